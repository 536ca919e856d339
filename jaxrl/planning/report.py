"""A plan as data, which `--json` prints, and as text."""

from typing import Any

import jax

from jaxrl.planning.hardware import GPU_SHARE, USUAL_GPU_SHARE
from jaxrl.planning.search import Candidate, Search
from jaxrl.telemetry.chips import GIB, MARGIN_MIB, MIB

_VERDICTS = {
    "within_margin": "Fits",
    "above_margin": f"Barely fits, with under {MARGIN_MIB // 1024} GiB to spare,",
    "memory_failure": "Does not fit",
}


def describe_candidate(search: Search, candidate: Candidate) -> dict[str, Any]:
    return {
        "fits": candidate.estimate.peak <= search.hardware.capacity,
        "peak_gib": _gib(candidate.estimate.peak),
        "mesh": candidate.mesh,
        "tokens_per_device": candidate.tokens_per_device,
        "remat": candidate.config.memory.remat,
        "flags": search.flags(candidate),
    }


def describe(search: Search, best: Candidate, unchecked: str | None) -> dict[str, Any]:
    hardware, found = search.hardware, best.estimate
    answer, environment = describe_candidate(search, best), {}
    if hardware.platform == "gpu" and found.peak + MARGIN_MIB * MIB > hardware.capacity * USUAL_GPU_SHARE / GPU_SHARE:
        environment["XLA_CLIENT_MEM_FRACTION"] = str(GPU_SHARE)
    label = "within_margin" if found.peak <= hardware.limit else "above_margin" if answer["fits"] else "memory_failure"
    return answer | {
        "hardware": hardware.name,
        "platform": hardware.platform,
        "devices": hardware.devices,
        "capacity_gib": _gib(hardware.capacity),
        "margin_gib": _gib(hardware.capacity - found.peak),
        "label": label,
        "source": "estimate" if unchecked else "compiler",
        "why_estimate": unchecked,
        "phase": found.phase,
        "phases": {
            phase: {name: _gib(size) for name, size in parts.items() if size} | {"total": _gib(found.total(phase))}
            for phase, parts in found.phases.items()
        },
        "offloaded_gib": _gib(found.offloaded),
        "longest_prompt": search.prompt,
        "slots": best.sampler_shards * best.sampler.slots if best.sampler else 0,
        "cache_tokens": best.sampler_shards * best.sampler.pages * best.sampler.page_size if best.sampler else 0,
        "environment": environment,
        "colocated": best.config.rollout.engine == "sglang" and best.config.sglang.colocate,
        "jax": jax.__version__,
    }


def as_text(answer: dict[str, Any]) -> str:
    where = "in all" if answer["platform"] == "cpu" else "on each chip"
    lines = [
        f"{_VERDICTS[answer['label']]} on {answer['hardware']}: {answer['peak_gib']:.2f} of "
        f"{answer['capacity_gib']:.2f} GiB {where}, in {answer['phase']}. Margin: {answer['margin_gib']:.2f} GiB.",
        f"This is only an estimate: {answer['why_estimate']}."
        if answer["why_estimate"]
        else f"Checked with the {answer['platform'].upper()} compiler of JAX {answer['jax']}.",
        f"Settings: {_settings(answer)}; prompts of up to {answer['longest_prompt']:,} tokens.",
        "",
        *_table(answer["phases"]),
        "",
    ]
    if answer["slots"]:
        lines.append(f"The sampler has {answer['slots']:,} slots, and pages for {answer['cache_tokens']:,} tokens.")
    if answer["offloaded_gib"]:
        lines.append(f"Host memory holds {answer['offloaded_gib']:.2f} GiB more for each chip.")
    if answer["colocated"]:
        lines.append("This leaves out what a colocated SGLang server still holds after it has released its memory.")
    given = answer["as_given"]
    if "error" in given:
        lines.append(f"Your settings as they are do not work here. {given['error']}")
    elif answer["flags"]:
        lines.append(f"Your settings as they are need about {given['peak_gib']:.2f} GiB.")
    if not answer["flags"]:
        lines.append("Your settings need no change." if answer["fits"] else "No other settings need less.")
    else:
        lines += ["Add these flags:" if answer["fits"] else "The table is for the leanest:", _flags(answer)]
    lines += [f"Set {name}={value} in the environment." for name, value in answer["environment"].items()]
    if answer["alternatives"]:
        lines += ["", "Next best, by the estimate:"]
        lines += [f"  {other['peak_gib']:6.2f} GiB  {_settings(other)}" for other in answer["alternatives"]]
    if answer["would_fit"]:
        lines += ["", "These would fit, by the estimate:"]
        for other in answer["would_fit"]:
            lines += [f"  {other['peak_gib']:.2f} GiB on {other['hardware']}", "  " + _flags(other)]
    elif not answer["fits"]:
        lines.append("No single change makes it fit. Take a smaller model, or chips with more memory.")
    return "\n".join(line.rstrip() for line in lines)


def _table(phases: dict[str, dict[str, float]]) -> list[str]:
    names = sorted(dict.fromkeys(name for parts in phases.values() for name in parts), key=lambda name: name == "total")
    rows = [["GiB", *phases]]
    rows += [[name, *(f"{parts[name]:.2f}" if name in parts else "" for parts in phases.values())] for name in names]
    return [
        f"  {row[0]:16}" + "".join(cell.rjust(len(top) + 3) for cell, top in zip(row[1:], phases, strict=True))
        for row in rows
    ]


def _settings(plan: dict[str, Any]) -> str:
    mesh = ", ".join(f"{axis} {size}" for axis, size in plan["mesh"].items() if size > 1 or axis == "data")
    return f"{mesh}; {plan['tokens_per_device']:,} tokens a device; remat {plan['remat']}"


def _flags(plan: dict[str, Any]) -> str:
    return "  " + " ".join(plan["flags"])


def _gib(size: float) -> float:
    return round(size / GIB, 2)
