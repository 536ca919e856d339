"""The JobSet that runs a bundle's image on GKE."""

import json
import math
import re
import string
from argparse import Namespace
from pathlib import Path

from jaxrl.errors import UserError
from tpu.hardware import Slice

_EXIT_DELAY = 60  # seconds: twice the time from a Spot node's notice to its end


def hosts_of(options: Namespace, kind: Slice) -> int:
    chips_per_host = options.chips_per_host or min(4, kind.chips)
    if kind.chips % chips_per_host:
        raise UserError(f"--chips-per-host={chips_per_host} does not divide the {kind.chips} chips of a slice.")
    return kind.chips // chips_per_host


def manifest(options: Namespace, kind: Slice, flags: list[str]) -> str:
    topology, hosts = options.topology or kind.topology(), hosts_of(options, kind)
    sides = [int(side) for side in topology.split("x")] if re.fullmatch(r"\d+(x\d+)+", topology) else []
    if len(sides) != kind.generation.axes or math.prod(sides) != kind.chips:
        raise UserError(f"--topology must have {kind.generation.axes} sides and {kind.chips} chips; got {topology!r}.")
    if options.slices > 1 and hosts == 1:
        raise UserError("On GKE, --slices needs slices of more than one host.")
    if not all("=" in label for label in options.selector):
        raise UserError("--selector must be KEY=VALUE.")
    selector = {
        "cloud.google.com/gke-tpu-accelerator": kind.generation.gke_label,
        "cloud.google.com/gke-tpu-topology": topology,
        **({"cloud.google.com/gke-spot": "true"} if options.spot else {}),
        **dict(label.split("=", 1) for label in options.selector),
    }
    values = {
        **{key: getattr(options, key) for key in ("name", "restarts", "slices", "service_account", "image")},
        "hosts": hosts,
        "chips_per_host": kind.chips // hosts,
        "selector": selector,
        "exit_delay": str(_EXIT_DELAY if hosts > 1 else 0),
        "flags": [flag.replace("$", "$$") for flag in flags],  # Kubernetes would expand $(NAME)
        "secrets": [{"secretRef": {"name": name}} for name in options.secret],
    }
    template = Path(__file__).with_name("jobset.yaml").read_text().partition("\n")[2]
    return string.Template(template).substitute({key: _as_yaml(value) for key, value in values.items()})


def _as_yaml(value: object) -> str:
    """JSON is YAML, but for its surrogate pairs and some raw control characters."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[^ -~]", lambda found: f"\\U{ord(found[0]):08x}", text)
