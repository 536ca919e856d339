"""Describes a fleet's part of a plan as data, which `--json` prints, and as text."""

import math
from typing import TypedDict

from jaxrl.planning.fleet import MOST_SLICES, Servers
from jaxrl.planning.search import Candidate
from jaxrl.planning.tables import gib, in_gib, mesh_text, table_lines


class FleetPlan(TypedDict):
    """docs/planning.md explains the keys."""

    hardware: str
    slices: int
    fits: bool
    peak_gib: float
    capacity_gib: float
    mesh: dict[str, int]
    phases: dict[str, dict[str, float]]
    slots: int
    cache_tokens: int
    sample_seconds: float
    train_seconds: float
    keeps_up: bool
    slices_to_keep_up: int | None
    samples_ahead: bool
    would_fit: str | None
    flags: list[str]


def describe_fleet(servers: Servers, trainer: Candidate) -> FleetPlan:
    server = servers.server
    config = servers.config
    hardware = servers.hardware
    fits = server.peak <= hardware.capacity
    larger = None if fits else servers.least_that_fits()
    sampling = servers.step_seconds(servers.slices)
    training = trainer.seconds * config.algorithm.mini_batches * config.algorithm.epochs

    flags = [f"--fleet={hardware.name}"]
    if servers.slices > 1:
        flags.append(f"--fleet-slices={servers.slices}")
    if server.mesh:
        flags.append(f"--fleet-mesh=tensor={server.mesh.tensor},expert={server.mesh.expert}")
    if (wanted := server.shards * server.spec.most_running) > config.sglang.concurrency:
        flags.append(f"--config.sglang.concurrency={wanted}")
    return {
        "hardware": hardware.name,
        "slices": servers.slices,
        "fits": fits,
        "peak_gib": gib(server.peak),
        "capacity_gib": gib(hardware.capacity),
        "mesh": dict(server.model.layout.mesh.shape),
        "phases": in_gib(server.phases),
        "slots": server.shards * server.spec.slots,
        "cache_tokens": server.shards * server.spec.pages * server.spec.page_size,
        "sample_seconds": round(sampling, 1),
        "train_seconds": round(training, 1),
        "keeps_up": sampling <= training,
        "slices_to_keep_up": servers.slices_for(training),
        "samples_ahead": config.rollout.max_staleness > 0,
        "would_fit": larger.name if larger else None,
        "flags": flags,
    }


def fleet_lines(fleet: FleetPlan) -> list[str]:
    lines = [
        f"A server {'fits' if fleet['fits'] else 'does not fit'} on {fleet['hardware']}, by the estimate: "
        f"{fleet['peak_gib']:.2f} of {fleet['capacity_gib']:.2f} GiB on each chip.",
        f"Each has {mesh_text(fleet['mesh'])}; {fleet['slots']:,} slots; pages for {fleet['cache_tokens']:,} tokens.",
        "",
        *table_lines(fleet["phases"]),
        "",
    ]
    if not fleet["fits"]:
        larger = fleet["would_fit"]
        return [*lines, f"It would fit on {larger}." if larger else "It fits on no larger slice of these chips."]

    needed = fleet["slices_to_keep_up"]
    if fleet["keeps_up"]:
        verdict = "Sampling keeps up" + (f", and would with {_slices(needed)}." if needed != fleet["slices"] else ".")
    elif needed:
        verdict = f"The trainer waits for samples. {_slices(needed)} would keep up."
    else:
        verdict = f"The trainer waits for samples, and would with {MOST_SLICES} slices. Raise rollout.max_staleness."
    lines += [
        f"At the longest length, a step takes {_roughly(fleet['sample_seconds'])} s to sample on "
        f"{_slices(fleet['slices'])} and {_roughly(fleet['train_seconds'])} s to train.",
        f"{verdict} This is a rough estimate, which no timing has checked.",
    ]
    if not fleet["samples_ahead"]:
        lines.append("At rollout.max_staleness=0 the two take turns, so their times add up. Set it to 1 or more.")
    return [*lines, "Give `tpu/launch run` these too:", "  " + " ".join(fleet["flags"])]


def _slices(count: int | None) -> str:
    return "1 slice" if count == 1 else f"{count} slices"


def _roughly(seconds: float) -> str:
    """Two significant digits."""
    return f"{round(seconds, 1 - math.floor(math.log10(seconds or 1))):,g}"
