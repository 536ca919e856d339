"""`jaxrl plan`: ranks settings by the quick estimate, checks the best with the compiler, and reports."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jaxrl.config import Config
from jaxrl.config.values import DataSource
from jaxrl.data.problems import load_problems
from jaxrl.data.sources import is_hub_name
from jaxrl.errors import UserError
from jaxrl.models.source import architecture_of, small_files
from jaxrl.planning import compiler, shapes
from jaxrl.planning.hardware import Hardware
from jaxrl.planning.report import as_text, describe, describe_candidate
from jaxrl.planning.search import Candidate, Search, changed
from jaxrl.rollout.episodes import episode_kind

log = logging.getLogger("jaxrl")

_DOUBT = 1.1  # room for the estimate's error, where no compiler will check it
_MOST_COMPILES = 3
_ADAPTER_RANK = 32


def plan(config: Config, hardware: str, *, as_json: bool, quick: bool) -> int:
    """Returns 0 whether or not the run fits: either is an answer."""
    target, arch = Hardware.named(hardware), architecture_of(config.model.path)
    search = Search(config, arch, target, _longest_prompt(config, target))
    shapes.sampling_limits(config, arch, search.prompt)
    unchecked = "--quick compiles nothing" if quick else compiler.why_not_compiled(target)
    ranked = search.ranked(target.limit / (_DOUBT if unchecked else 1))
    if not ranked:
        raise UserError(f"No mesh of {target.name} divides this model. Try a number of devices that is a power of two.")
    best = ranked[0]
    if not unchecked and best.estimate.peak > _DOUBT * target.capacity:
        unchecked = "it is too far from fitting to be worth compiling"
    if not unchecked:
        try:
            best, ranked = _settle(search, ranked)
        except compiler.CompileFailed as error:
            unchecked = f"the compiler failed ({error})"

    answer = describe(search, best, unchecked) | {"as_given": _as_given(search, best)}
    others = [other for other in ranked[1:] if other.estimate.peak <= target.limit and other.mesh != best.mesh]
    by_mesh = {repr(other.mesh): other for other in reversed(others)}
    runners_up = [other for other in others if by_mesh[repr(other.mesh)] is other][:3] if answer["fits"] else []
    answer["alternatives"] = [describe_candidate(search, other) for other in runners_up]
    answer["would_fit"] = list(_what_would_fit(search)) if best.estimate.peak > target.limit else []
    print(json.dumps(answer) if as_json else as_text(answer))
    return 0


def _longest_prompt(config: Config, hardware: Hardware) -> int:
    """A run on this machine has its data at hand. Any other is planned for the longest prompt that is allowed."""
    data = config.data
    sources: dict[Any, DataSource] = {"train": data.train} | ({"test": data.eval} if data.eval else {})
    remote = any(
        source.startswith("hf:") or is_hub_name(source.split(":")[0].split("@")[0])
        for source in sources.values()
        if isinstance(source, str)
    )
    if hardware.platform == "cpu" and not remote and not config.eval.sets:
        from transformers import AutoTokenizer

        with suppress(UserError, OSError, ValueError):
            folder = small_files(config.model.path)
            if any(folder.glob("tokenizer*")):
                tokenizer = AutoTokenizer.from_pretrained(folder)
                loaded = [load_problems(s, split, data, tokenizer, needs_answer=False) for split, s in sources.items()]
                return max(problems.longest_prompt for problems in loaded)
    return data.max_prompt_tokens


def _settle(search: Search, ranked: list[Candidate]) -> tuple[Candidate, list[Candidate]]:
    """Compiles the best. If that needs more than there is, ranks again with the estimate's error allowed for."""
    tried: list[tuple[Candidate, list[Candidate]]] = []
    limit = search.hardware.limit
    while len(tried) < _MOST_COMPILES and all(ranked[0].config != earlier.config for earlier, _ in tried):
        checked = _compiled(search, ranked[0])
        tried.append((checked, ranked))
        if checked.estimate.peak <= limit:
            break
        ranked = search.ranked(limit * ranked[0].estimate.least_peak / checked.estimate.least_peak)
    return min(tried, key=lambda attempt: attempt[0].estimate.peak)


def _compiled(search: Search, candidate: Candidate) -> Candidate:
    found, hardware = candidate.estimate, search.hardware
    for phase in found.programs:
        # Decoding is slow to compile for a CPU, and its scratch is small beside the process's own memory.
        if phase == "actor_update" or hardware.platform != "cpu":
            log.info("Compiling %s for %s.", "decoding" if phase == "rollout" else "the train step", hardware.name)
            size = compiler.compiled_bytes(candidate.config, search.arch, hardware, search.prompt, phase)
            found = found.corrected(phase, size * (hardware.devices if hardware.platform == "cpu" else 1))
    return dataclasses.replace(candidate, estimate=found)


def _as_given(search: Search, best: Candidate) -> dict[str, Any]:
    try:
        return describe_candidate(search, search.as_given() if search.flags(best) else best)
    except UserError as error:
        return {"fits": False, "error": str(error)}


def _what_would_fit(search: Search) -> Iterator[dict[str, Any]]:
    """The least change of each kind that fits by the estimate, with the leanest settings."""
    config, hardware = search.config, search.hardware
    new_tokens = config.rollout.max_new_tokens
    shorter = [
        changed(changed(config, "rollout", max_new_tokens=n), "eval", max_new_tokens=None)
        for n in (new_tokens // 2, new_tokens // 4, new_tokens // 8)
        if n > config.algorithm.overlong_buffer and episode_kind(config).can_be_shortened
    ]
    kinds = [
        [(config, larger) for larger in hardware.larger()],
        [(changed(config, "model", dtype="bfloat16"), hardware)],
        [(changed(config, "model", lora_rank=config.model.lora_rank or _ADAPTER_RANK), hardware)],
        [(changed(config, "rollout", engine="sglang"), hardware)] * (hardware.platform != "cpu"),
        [(other, hardware) for other in shorter],
    ]
    for options in kinds:
        for other, target in (option for option in options if option != (config, hardware)):
            trial = Search(other, search.arch, target, search.prompt)
            if found := trial.first_fit(target.limit / _DOUBT):
                yield describe_candidate(trial, found) | {"hardware": target.name, "flags": search.flags(found)}
                break
