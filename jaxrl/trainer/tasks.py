"""A run's tasks and held-out sets, each with its problems loaded."""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from jaxrl.config import Config
from jaxrl.config.tasks import task_weights
from jaxrl.config.values import DataSource, is_generator
from jaxrl.data.generated import HELD_OUT_ROWS, GeneratedProblems, held_out_rows
from jaxrl.data.problems import load_problems
from jaxrl.data.sources import source_name
from jaxrl.data.store import Problems
from jaxrl.data.types import Problem
from jaxrl.errors import UserError, naming
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes import episode_kind
from jaxrl.rollout.groups import GroupRunner
from jaxrl.rollout.mixture import Source
from jaxrl.runs.run_folder import RunFolder
from jaxrl.samplers.types import Sampler
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.evaluation import Evaluation, Evaluator
from jaxrl.trainer.harnesses import Harness, Harnesses
from jaxrl.trainer.prompting import Prompting, days_begun, earlier_promptings

log = logging.getLogger("jaxrl")


@dataclass(frozen=True)
class Task:
    """Problems, an episode and a reward. A held-out set is one too."""

    harness: Harness
    chat: Chat
    setting: str  # that holds its data
    problems: Problems  # of a generator in training, only the first few
    generated: GeneratedProblems | None = None

    @property
    def source(self) -> Source:
        return self.generated or self.problems

    @property
    def longest_prompt(self) -> int:
        return self.harness.config.data.max_prompt_tokens if self.generated else self.problems.longest_prompt

    def runner(self, sampler: Sampler) -> GroupRunner:
        return self.harness.runner(sampler, self.chat)


def load_data(
    training: Harnesses, evaluation: Harnesses, base: BaseModel, folder: RunFolder
) -> tuple[dict[str, Task], dict[str, Task]]:
    """Returns the tasks and the held-out sets. A run that has begun keeps the prompts that it began with."""
    prompting = Prompting(base.tokenizer, base.model.arch.vocab, folder.started)
    began_with = folder.description.get("data_fingerprint") if folder.description else None
    try:
        tasks = load_tasks(training, prompting)
    except UserError:  # perhaps of rows that an earlier version took
        if not (began_with and (as_begun := _load_as_begun(training, prompting, folder, began_with))):
            raise
        tasks, prompting = as_begun
    if began_with and began_with != data_fingerprint(tasks):
        tasks, prompting = _load_as_begun(training, prompting, folder, began_with) or (tasks, prompting)
    as_released = prompting.as_released or folder.is_of_first_release
    return tasks, load_held_out_sets(evaluation, replace(prompting, as_released=as_released))


def prompting_of(base: BaseModel, folder: RunFolder) -> Prompting:
    """For the held-out sets alone, where there is no fingerprint to test a guess against."""
    prompting = Prompting(base.tokenizer, base.model.arch.vocab, folder.started, folder.is_of_first_release)
    days = days_begun(prompting, folder, base.config.data)
    return replace(prompting, now=days[0]) if days else prompting


def load_tasks(harnesses: Harnesses, prompting: Prompting) -> dict[str, Task]:
    return {name: _load_task(harness, prompting) for name, harness in harnesses.items()}


def load_held_out_sets(harnesses: Harnesses, prompting: Prompting) -> dict[str, Task]:
    return {name: _load_held_out_set(harness, prompting) for name, harness in harnesses.items()}


def data_fingerprint(tasks: Mapping[str, Task]) -> str:
    """Identifies the problems of all tasks, whatever their weights."""
    of_tasks = {name: task.problems.fingerprint for name, task in tasks.items()}
    return of_tasks.get("") or hashlib.sha256(json.dumps(of_tasks, sort_keys=True).encode()).hexdigest()


def make_evaluator(sets: Mapping[str, Task], sampler: Sampler, config: Config) -> Evaluator:
    evaluations = [
        Evaluation(name, each.runner(sampler), _held_out_problems(each, name if name in config.tasks else ""))
        for name, each in sets.items()
    ]
    return Evaluator(evaluations, config.seed, task_weights(config) if config.tasks else {})


def _load_as_begun(
    harnesses: Harnesses, prompting: Prompting, folder: RunFolder, fingerprint: str
) -> tuple[dict[str, Task], Prompting] | None:
    """The tasks as an earlier version rendered them, if that gives `fingerprint`. The folder takes their date."""
    harness = harnesses.get("")  # That version had no `tasks`, and no episode with tools.
    if not harness or episode_kind(harness.config).tool_schemas():
        return None
    for earlier in earlier_promptings(prompting, folder, harness.config.data):
        try:
            tasks = {"": _load_task(harness, earlier, report=False)}
        except UserError:
            continue
        if data_fingerprint(tasks) != fingerprint:
            continue
        folder.started = earlier.now or folder.started
        if earlier.as_released:
            log.warning(
                "This run began without the rows' tools in its prompts, or with ShareGPT or templated rows taken for "
                "plain questions, and stays so. A new run_dir reads them as this version does."
            )
        return tasks, earlier
    return None


def _held_out_problems(held_out: Task, task: str) -> list[Problem]:
    problems = held_out.problems[: held_out.harness.config.eval.max_problems or None]
    return [replace(problem, task=task) for problem in problems]


def _load_task(harness: Harness, prompting: Prompting, *, report: bool = True) -> Task:
    source = harness.config.data.train
    setting = f"{harness.entry or 'data'}.train"
    chat = harness.make_chat(prompting)
    if not is_generator(source):
        return Task(harness, chat, setting, _load(harness, prompting, source, "train", setting, report))
    with naming(harness.entry):
        generated = GeneratedProblems(
            source,
            harness.config.seed,
            lambda rows, name, report: _load(harness, prompting, rows, "train", name, report),
        )
    return Task(harness, chat, setting, generated.first, generated)


def _load_held_out_set(harness: Harness, prompting: Prompting) -> Task:
    if prompting.as_released and not episode_kind(harness.config).tool_schemas():
        with suppress(UserError):  # The set may be newer than the run, in a form that only this version reads.
            return _read_held_out_set(harness, prompting)
    return _read_held_out_set(harness, replace(prompting, as_released=False))


def _read_held_out_set(harness: Harness, prompting: Prompting) -> Task:
    source = harness.config.data.eval
    setting = harness.entry if harness.entry.startswith("eval.") else f"{harness.entry or 'data'}.eval"
    if is_generator(source):
        with naming(harness.entry):
            source = held_out_rows(source, harness.config.eval.max_problems or HELD_OUT_ROWS)
    return Task(harness, harness.make_chat(prompting), setting, _load(harness, prompting, source, "test", setting))


def _load(
    harness: Harness,
    prompting: Prompting,
    source: DataSource,
    split: Literal["train", "test"],
    setting: str,
    report: bool = True,
) -> Problems:
    with naming(harness.entry):
        problems = load_problems(
            source,
            split,
            harness.config.data,
            prompting.tokenizer,
            needs_answer=harness.needs_answer,
            setting=setting,
            report=report,
            tools=None if prompting.as_released else episode_kind(harness.config).tool_schemas(),
            now=prompting.now,
            vocab_size=prompting.vocab_size,
        )
    if check_row := harness.scorer.check_row:
        for problem in problems:
            with naming(f"{source_name(source, setting)}, row {problem.index}"):
                check_row(problem.row)
    return problems
