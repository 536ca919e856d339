"""`jaxrl plan`: ranks settings by the quick estimate, checks the best with the compiler, and reports."""

import dataclasses
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, cast

from jaxrl.config import Config
from jaxrl.config.tasks import most_prompt_tokens
from jaxrl.config.values import DataSource, is_generator
from jaxrl.data.problems import load_problems
from jaxrl.data.sources import is_hub_name
from jaxrl.errors import UserError
from jaxrl.models.checkpoints.files import small_files
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.planning import compiler, shapes
from jaxrl.planning.fleet import Servers
from jaxrl.planning.fleet_report import describe_fleet
from jaxrl.planning.hardware import Hardware
from jaxrl.planning.report import AsGiven, Suggestion, as_text, describe_plan, summarise
from jaxrl.planning.search import Candidate, Search, changed
from jaxrl.rollout.episodes import episode_kind

log = logging.getLogger("jaxrl")

_ESTIMATE_MARGIN = 1.1  # room for the estimate's error, where no compiler will check it
_MOST_COMPILES = 3
_MOST_ALTERNATIVES = 3
_SUGGESTED_LORA_RANK = 32


def plan(config: Config, hardware: str, *, as_json: bool, quick: bool, fleet: str = "", fleet_mesh: str = "") -> int:
    """Prints a plan for the named hardware. Returns the exit code, which is 0 whether or not the run fits.

    With a `fleet`, the config must be one that samples on servers.
    """
    target = Hardware.named(hardware)
    if fleet_mesh and not fleet:
        raise UserError("--fleet-mesh needs --fleet, which names the hardware.")
    arch = architecture_of(config.model.path)
    search = Search(config, arch, target, _longest_prompt(config, target))
    shapes.sampling_limits(config, arch, search.longest_prompt)
    servers = Servers(config, arch, fleet, fleet_mesh, search.longest_prompt) if fleet else None
    why_estimate = "--quick compiles nothing" if quick else compiler.why_not_compiled(target)
    ranked = search.ranked(target.limit / (_ESTIMATE_MARGIN if why_estimate else 1))
    if not ranked:
        raise UserError(f"No mesh of {target.name} divides this model. Try a number of devices that is a power of two.")
    best = ranked[0]
    if not why_estimate and best.estimate.peak > _ESTIMATE_MARGIN * target.capacity:
        why_estimate = "it is too far from fitting to be worth compiling"
    if not why_estimate:
        try:
            best, ranked = _best_by_compiler(search, ranked)
        except compiler.CompileFailed as error:
            why_estimate = f"the compiler failed ({error})"

    runners_up = _runners_up(ranked, best, target.limit) if best.estimate.peak <= target.capacity else []
    answer = describe_plan(
        search,
        best,
        why_estimate,
        as_given=_as_given(search, best),
        alternatives=[summarise(search, other) for other in runners_up],
        would_fit=list(_what_would_fit(search)) if best.estimate.peak > target.limit else [],
        fleet=describe_fleet(servers, best) if servers else None,
    )
    print(json.dumps(answer) if as_json else as_text(answer))
    return 0


def _longest_prompt(config: Config, hardware: Hardware) -> int:
    """The prompt length to plan for: measured if the run and its data are on this machine, or else the limit."""
    data = config.data
    sources: dict[Literal["train", "test"], DataSource] = {"train": data.train}
    if data.eval:
        sources["test"] = data.eval
    is_remote = any(
        source.startswith("hf:") or is_hub_name(source.split(":")[0].split("@")[0])
        for source in sources.values()
        if isinstance(source, str)
    )
    if (
        hardware.platform == "cpu"
        and not is_remote
        and not (config.sft.enabled or config.eval.sets or config.tasks or any(map(is_generator, sources.values())))
    ):
        from transformers import AutoTokenizer

        with suppress(UserError, OSError, ValueError):
            folder = small_files(config.model.path)
            if any(folder.glob("tokenizer*")):
                tokenizer = AutoTokenizer.from_pretrained(folder)
                tools = episode_kind(config).tool_schemas()
                return max(
                    load_problems(source, split, data, tokenizer, needs_answer=False, tools=tools).longest_prompt
                    for split, source in sources.items()
                )
    return most_prompt_tokens(config)


def _best_by_compiler(search: Search, ranked: list[Candidate]) -> tuple[Candidate, list[Candidate]]:
    """Compiles the best candidate. If that needs too much, ranks again with the estimate's error allowed for.

    Returns the leanest that was compiled, and the ranking that it came from.
    """
    tried: list[tuple[Candidate, list[Candidate]]] = []
    limit = search.hardware.limit
    while len(tried) < _MOST_COMPILES and all(ranked[0].config != earlier.config for earlier, _ in tried):
        checked = _with_compiled_sizes(search, ranked[0])
        tried.append((checked, ranked))
        if checked.estimate.peak <= limit:
            break
        ranked = search.ranked(limit * ranked[0].estimate.least_peak / checked.estimate.least_peak)
    return min(tried, key=lambda attempt: attempt[0].estimate.peak)


def _with_compiled_sizes(search: Search, candidate: Candidate) -> Candidate:
    """The candidate, with its estimate corrected by the compiler."""
    hardware = search.hardware
    estimate = candidate.estimate
    for phase in estimate.programs:
        # Decoding is slow to compile for a CPU, and its scratch is small beside the process's own memory.
        if phase == "actor_update" or hardware.platform != "cpu":
            log.info("Compiling %s for %s.", "decoding" if phase == "rollout" else "the train step", hardware.name)
            size = compiler.compiled_bytes(candidate.config, search.arch, hardware, search.longest_prompt, phase)
            estimate = estimate.corrected(phase, size * (hardware.devices if hardware.platform == "cpu" else 1))
    return dataclasses.replace(candidate, estimate=estimate)


def _runners_up(ranked: list[Candidate], best: Candidate, limit: float) -> list[Candidate]:
    """The best candidate that fits on each of the next few meshes."""
    by_mesh: dict[str, Candidate] = {}
    for other in ranked[1:]:
        if other.estimate.peak <= limit and other.mesh != best.mesh:
            by_mesh.setdefault(repr(other.mesh), other)
    return list(by_mesh.values())[:_MOST_ALTERNATIVES]


def _as_given(search: Search, best: Candidate) -> AsGiven:
    try:
        return cast(AsGiven, summarise(search, search.as_given() if search.flags(best) else best))
    except UserError as error:
        return {"fits": False, "error": str(error)}


def _what_would_fit(search: Search) -> Iterator[Suggestion]:
    """Yields the least change of each kind that makes the run fit, by the estimate."""
    config = search.config
    hardware = search.hardware
    can_use_servers = hardware.platform != "cpu" and not config.sft.enabled
    kinds = [
        [(config, larger) for larger in hardware.larger()],
        [(changed(config, "model", dtype="bfloat16"), hardware)],
        [(changed(config, "model", lora_rank=config.model.lora_rank or _SUGGESTED_LORA_RANK), hardware)],
        [(changed(config, "rollout", engine="sglang"), hardware)] if can_use_servers else [],
        [(other, hardware) for other in _shorter(config)],
    ]
    for options in kinds:
        for other, target in options:
            if (other, target) == (config, hardware):
                continue
            trial = Search(other, search.arch, target, search.longest_prompt)
            if found := trial.first_fit(target.limit / _ESTIMATE_MARGIN):
                yield {**summarise(trial, found), "hardware": target.name, "flags": search.flags(found)}
                break


def _shorter(config: Config) -> list[Config]:
    """The run with a half, a quarter and an eighth of its longest response or conversation."""
    if config.sft.enabled:
        return [changed(config, "sft", max_tokens=max(2, config.sft.max_tokens // share)) for share in (2, 4, 8)]
    new_tokens = config.rollout.max_new_tokens
    return [
        changed(changed(config, "rollout", max_new_tokens=length), "eval", max_new_tokens=None)
        for length in (new_tokens // 2, new_tokens // 4, new_tokens // 8)
        if length > config.algorithm.overlong_buffer and not config.tasks and episode_kind(config).can_be_shortened
    ]
