"""The launcher's command line."""

import argparse
import re
from collections.abc import Callable
from typing import NoReturn

from jaxrl.errors import UserError
from tpu.pod import ROUTES

_NAME = r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?(-fleet-[0-9]+)?"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse() -> tuple[argparse.Namespace, list[str]]:
    """Returns the options, and the trainer's `--config.KEY=VALUE` flags."""
    parser = _Parser("tpu/launch", description="Trains on Cloud TPU. See docs/tpu.md.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("name", type=_like(_NAME, "up to 40 of a-z, 0-9 and inner -"))
        sub.add_argument("--dry-run", action="store_true", help="print the commands or the manifest, and do nothing")
        if name != "gke":
            sub.add_argument("--zone", required=True, type=_like(r"[a-z0-9]+(-[a-z0-9]+){2}", "like us-east5-b"))
            sub.add_argument("--project", default="", help="default: gcloud's")
            sub.add_argument("--route", choices=ROUTES, default="external", help="how ssh reaches the hosts")
        return sub

    sub = command("run", "Create the pod if need be, train on it through preemptions, and delete it.")
    _add_job(sub, restarts=3)
    sub.add_argument("--fleet", default="", metavar="HARDWARE", help="a slice, such as v6e-8, that samples for the pod")
    sub.add_argument("--fleet-slices", type=_at_least(1), metavar="N", help="each is one server; default: 1")
    sub.add_argument("--fleet-mesh", default="", metavar="tensor=N,expert=N", help="default: as many as divide")
    sub.add_argument("--fleet-spot", action="store_true", help="use Spot VMs for the fleet, even if not for the pod")
    sub.add_argument("--reserved", action="store_true", help="use reserved capacity")
    sub.add_argument("--runtime", default="", help="default: the one for the hardware")
    _add_many(sub, "--create-flag", "FLAG", "for `queued-resources create`, as in --create-flag=--network=NAME")
    _add_many(sub, "--env", "NAME", "a variable to pass on", type=_like(r"[A-Za-z_]\w*", "a name, with no value"))
    sub.add_argument("--python", default="", metavar="PATH", help="a Python on the hosts that has jaxrl's dependencies")
    sub.add_argument("--keep", action="store_true", help="do not delete the pod when the run has finished")
    sub.add_argument("--poll", type=_seconds, default=30.0, metavar="SECONDS", help="between looks at the pod")
    sub.add_argument("--patience", type=_seconds, default=1800.0, metavar="SECONDS", help="with an unreachable pod")

    sub = command("logs", "Follow a host's log.")
    sub.add_argument("--slice", default="0", type=_like(r"\d+|all", "a number or `all`"))
    sub.add_argument("--host", default="0", type=_like(r"\d+|all", "a number or `all`"))
    sub.add_argument("--lines", type=_at_least(0), default=100)
    sub.add_argument("--no-follow", action="store_true")
    command("status", "Show the state of the pod and of each slice of its fleet.")
    command("stop", "Save a checkpoint and stop training. The pod stays.")
    command("delete", "Delete the pod and its fleet, or their places in the queue.")

    sub = command("gke", "Write an image's context and a JobSet, and print the commands that launch them.")
    _add_job(sub, restarts=10)
    sub.add_argument("--image", required=True, type=_like(r"\w[\w./:-]*", "an image's name"))
    sub.add_argument("--topology", default="", help="default: the squarest")
    sub.add_argument("--chips-per-host", type=_at_least(1), help="default: 4")
    sub.add_argument("--service-account", default="default", help="the Kubernetes account that may write run_dir")
    _add_many(sub, "--secret", "NAME", "a Kubernetes secret whose keys become variables")
    _add_many(sub, "--selector", "KEY=VALUE", "a further node label")

    options, overrides = parser.parse_known_args()
    if options.command == "gke" and any(word.startswith("--fleet") for word in overrides):
        raise UserError(
            "--fleet is not offered on GKE: a JobSet restarts all its slices together, and cannot delete another "
            "JobSet when it ends. Use `tpu/launch run`."
        )
    if overrides and "config" not in options:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    return options, overrides


def _add_job(sub: argparse.ArgumentParser, restarts: int) -> None:
    sub.epilog = "--config.KEY=VALUE overrides a setting, as for `jaxrl train`."
    sub.add_argument("--config", required=True, metavar="RECIPE[:PRESET]")
    sub.add_argument("--hardware", required=True, help="one slice, such as v6e-16")
    sub.add_argument("--slices", type=_at_least(1), default=1)
    sub.add_argument("--spot", action="store_true", help="use Spot VMs")
    sub.add_argument("--restarts", type=_at_least(0), default=restarts, help="after failures other than preemption")
    _add_many(sub, "--ship", "PATH", "a file or folder to ship, besides those that the settings name")
    _add_many(sub, "--on-hosts", "PATH", "a file or folder that the hosts will have, and that is not shipped")
    sub.add_argument("--requirements", default="", metavar="FILE", help="for pip, on every host")
    sub.add_argument("--setup", default="", metavar="FILE", help="a bash script for every host, before each start")


def _add_many(sub: argparse.ArgumentParser, flag: str, metavar: str, summary: str, type: Callable = str) -> None:
    sub.add_argument(flag, action="append", default=[], type=type, metavar=metavar, help=f"{summary}; may be repeated")


def _like(pattern: str, wanted: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"must be {wanted}")  # not echoed, since it may be a secret
        return text

    return check


def _at_least(low: int) -> Callable[[str], int]:
    return lambda text: int(_like(rf"0*[{low}-9]\d*", f"a whole number from {low}")(text))


def _seconds(text: str) -> float:
    return float(_like(r"(?=.*[1-9])\d*\.?\d+", "a positive number")(text))
