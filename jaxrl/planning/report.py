"""Describes a plan as data, which `--json` prints, and as text."""

import math
from typing import NotRequired, TypedDict

import jax

from jaxrl.planning.fleet_report import FleetPlan, fleet_lines
from jaxrl.planning.hardware import GPU_SHARE, USUAL_GPU_SHARE
from jaxrl.planning.search import Candidate, Search
from jaxrl.planning.tables import gib, in_gib, mesh_text, table_lines
from jaxrl.telemetry.chips import MARGIN_MIB, MIB

_VERDICTS = {
    "within_margin": "Fits",
    "above_margin": f"Barely fits, with under {MARGIN_MIB // 1024} GiB to spare,",
    "memory_failure": "Does not fit",
}


class Summary(TypedDict):
    """One choice of settings, and the memory that it needs."""

    fits: bool
    peak_gib: float
    mesh: dict[str, int]
    tokens_per_device: int
    remat: str
    flags: list[str]


class Suggestion(Summary):
    """Settings that fit, with the hardware that they fit on."""

    hardware: str


class AsGiven(TypedDict):
    """The user's own settings: a `Summary` of them, or the error that they cause."""

    fits: bool
    peak_gib: NotRequired[float]
    error: NotRequired[str]


class Plan(Suggestion):
    """The whole answer. docs/planning.md explains the keys."""

    platform: str
    devices: int
    topology: list[int]
    wraparound: list[bool]
    capacity_gib: float
    margin_gib: float
    label: str
    source: str
    why_estimate: str | None
    phase: str
    phases: dict[str, dict[str, float]]
    offloaded_gib: float
    longest_prompt: int
    supervised: bool
    slots: int
    cache_tokens: int
    environment: dict[str, str]
    colocated: bool
    jax: str
    as_given: AsGiven
    alternatives: list[Summary]
    would_fit: list[Suggestion]
    fleet: FleetPlan | None


def summarise(search: Search, candidate: Candidate) -> Summary:
    return {
        "fits": candidate.estimate.peak <= search.hardware.capacity,
        "peak_gib": gib(candidate.estimate.peak),
        "mesh": candidate.mesh,
        "tokens_per_device": candidate.tokens_per_device,
        "remat": candidate.config.memory.remat,
        "flags": search.flags(candidate),
    }


def describe_plan(
    search: Search,
    best: Candidate,
    why_estimate: str | None,
    as_given: AsGiven,
    alternatives: list[Summary],
    would_fit: list[Suggestion],
    fleet: FleetPlan | None,
) -> Plan:
    """Puts the answer together. `why_estimate` is None if the compiler has checked `best`."""
    hardware = search.hardware
    estimate = best.estimate
    summary = summarise(search, best)
    environment = {}
    usual_capacity = hardware.capacity * USUAL_GPU_SHARE / GPU_SHARE
    if hardware.platform == "gpu" and estimate.peak + MARGIN_MIB * MIB > usual_capacity:
        environment["XLA_CLIENT_MEM_FRACTION"] = str(GPU_SHARE)
    if estimate.peak <= hardware.limit:
        label = "within_margin"
    elif summary["fits"]:
        label = "above_margin"
    else:
        label = "memory_failure"
    return {
        **summary,
        "hardware": hardware.name,
        "platform": hardware.platform,
        "devices": hardware.devices,
        "topology": hardware.sides,
        "wraparound": hardware.wraparound,
        "capacity_gib": gib(hardware.capacity),
        "margin_gib": gib(hardware.capacity - estimate.peak),
        "label": label,
        "source": "estimate" if why_estimate else "compiler",
        "why_estimate": why_estimate,
        "phase": estimate.phase,
        "phases": in_gib(estimate.phases),
        "offloaded_gib": gib(estimate.offloaded),
        "longest_prompt": search.longest_prompt,
        "supervised": best.config.sft.enabled,
        "slots": best.sampler_shards * best.sampler.slots if best.sampler else 0,
        "cache_tokens": best.sampler_shards * best.sampler.pages * best.sampler.page_size if best.sampler else 0,
        "environment": environment,
        "colocated": best.config.rollout.engine == "sglang" and best.config.sglang.colocate,
        "jax": jax.__version__,
        "as_given": as_given,
        "alternatives": alternatives,
        "would_fit": would_fit,
        "fleet": fleet,
    }


def as_text(plan: Plan) -> str:
    """The plan as `jaxrl plan` prints it."""
    where = "in all" if plan["platform"] == "cpu" else "on each chip"
    rows = "conversations" if plan["supervised"] else "prompts"
    lines = [
        f"{_VERDICTS[plan['label']]} on {plan['hardware']}: {plan['peak_gib']:.2f} of "
        f"{plan['capacity_gib']:.2f} GiB {where}, in {plan['phase']}. Margin: {plan['margin_gib']:.2f} GiB.",
        f"This is only an estimate: {plan['why_estimate']}."
        if plan["why_estimate"]
        else f"Checked with the {plan['platform'].upper()} compiler of JAX {plan['jax']}.",
        f"Settings: {_settings(plan)}; {rows} of up to {plan['longest_prompt']:,} tokens.",
        "",
        *table_lines(plan["phases"]),
        "",
    ]
    if math.prod(plan["topology"]) > 1 and not all(plan["wraparound"]):
        shape = "x".join(map(str, plan["topology"]))
        axes = "on its shorter axis" if any(plan["wraparound"]) else "on any axis"
        lines.append(f"A {shape} slice has no wraparound links {axes}, so collectives there take twice as long.")
    if plan["slots"]:
        lines.append(f"The sampler has {plan['slots']:,} slots, and pages for {plan['cache_tokens']:,} tokens.")
    if plan["offloaded_gib"]:
        lines.append(f"Host memory holds {plan['offloaded_gib']:.2f} GiB more for each chip.")
    if plan["colocated"]:
        lines.append("This leaves out what a colocated SGLang server still holds after it has released its memory.")
    given = plan["as_given"]
    if "error" in given:
        lines.append(f"Your settings as they are do not work here. {given['error']}")
    elif plan["flags"]:
        lines.append(f"Your settings as they are need about {given['peak_gib']:.2f} GiB.")
    if not plan["flags"]:
        lines.append("Your settings need no change." if plan["fits"] else "No other settings need less.")
    else:
        lines += ["Add these flags:" if plan["fits"] else "The table is for the leanest:", _flags(plan)]
    lines += [f"Set {name}={value} in the environment." for name, value in plan["environment"].items()]
    if plan["alternatives"]:
        lines += ["", "Next best, by the estimate:"]
        lines += [f"  {other['peak_gib']:6.2f} GiB  {_settings(other)}" for other in plan["alternatives"]]
    if plan["would_fit"]:
        lines += ["", "These would fit, by the estimate:"]
        for other in plan["would_fit"]:
            lines += [f"  {other['peak_gib']:.2f} GiB on {other['hardware']}", "  " + _flags(other)]
    elif not plan["fits"]:
        lines.append("No single change makes it fit. Take a smaller model, or chips with more memory.")
    if plan["fleet"]:
        lines += ["", *fleet_lines(plan["fleet"])]
    return "\n".join(line.rstrip() for line in lines)


def _settings(summary: Summary) -> str:
    mesh = mesh_text(summary["mesh"])
    return f"{mesh}; {summary['tokens_per_device']:,} tokens a device; remat {summary['remat']}"


def _flags(summary: Summary) -> str:
    return "  " + " ".join(summary["flags"])
