"""A run's tasks and held-out sets, each with its problems loaded."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from jaxrl.config import Config
from jaxrl.config.tasks import task_weights
from jaxrl.config.values import DataSource, is_generator
from jaxrl.data.generated import HELD_OUT_ROWS, GeneratedProblems, held_out_rows
from jaxrl.data.problems import load_problems
from jaxrl.data.sources import source_name
from jaxrl.data.store import Problems
from jaxrl.data.types import Problem
from jaxrl.errors import naming
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes import episode_kind
from jaxrl.rollout.groups import GroupRunner
from jaxrl.rollout.mixture import Source
from jaxrl.samplers.types import Sampler
from jaxrl.trainer.evaluation import Evaluation, Evaluator
from jaxrl.trainer.harnesses import Harness, Harnesses

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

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
    training: Harnesses, evaluation: Harnesses, tokenizer: "PreTrainedTokenizerBase", began_with: str | None
) -> tuple[dict[str, Task], dict[str, Task]]:
    """Returns the tasks and the held-out sets. `began_with` is the data's fingerprint in the run's folder, if any.

    A run that began before jaxrl showed a row's tools to the model keeps the prompts that it began with.
    """
    tasks = load_tasks(training, tokenizer)
    task = tasks.get("")
    has_changed = began_with and began_with != data_fingerprint(tasks)
    if has_changed and task and task.problems.has_tools and not episode_kind(task.harness.config).tool_schemas():
        as_before = load_tasks(_ignoring_tools(training), tokenizer)
        if data_fingerprint(as_before) == began_with:
            log.warning("This run began without the rows' tools in its prompts, and stays so. A new run_dir has them.")
            return as_before, load_held_out_sets(_ignoring_tools(evaluation), tokenizer)
    return tasks, load_held_out_sets(evaluation, tokenizer)


def load_tasks(harnesses: Harnesses, tokenizer: "PreTrainedTokenizerBase") -> dict[str, Task]:
    return {name: _load_task(harness, tokenizer) for name, harness in harnesses.items()}


def load_held_out_sets(harnesses: Harnesses, tokenizer: "PreTrainedTokenizerBase") -> dict[str, Task]:
    return {name: _load_held_out_set(harness, tokenizer) for name, harness in harnesses.items()}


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


def _ignoring_tools(harnesses: Harnesses) -> Harnesses:
    return {name: replace(harness, ignores_tools=True) for name, harness in harnesses.items()}


def _held_out_problems(held_out: Task, task: str) -> list[Problem]:
    problems = held_out.problems[: held_out.harness.config.eval.max_problems or None]
    return [replace(problem, task=task) for problem in problems]


def _load_task(harness: Harness, tokenizer: "PreTrainedTokenizerBase") -> Task:
    source = harness.config.data.train
    setting = f"{harness.entry or 'data'}.train"
    chat = harness.make_chat(tokenizer)
    if not is_generator(source):
        return Task(harness, chat, setting, _load(harness, tokenizer, source, "train", setting))
    with naming(harness.entry):
        generated = GeneratedProblems(
            source,
            harness.config.seed,
            lambda rows, name, report: _load(harness, tokenizer, rows, "train", name, report),
        )
    return Task(harness, chat, setting, generated.first, generated)


def _load_held_out_set(harness: Harness, tokenizer: "PreTrainedTokenizerBase") -> Task:
    source = harness.config.data.eval
    setting = harness.entry if harness.entry.startswith("eval.") else f"{harness.entry or 'data'}.eval"
    if is_generator(source):
        with naming(harness.entry):
            source = held_out_rows(source, harness.config.eval.max_problems or HELD_OUT_ROWS)
    return Task(harness, harness.make_chat(tokenizer), setting, _load(harness, tokenizer, source, "test", setting))


def _load(
    harness: Harness,
    tokenizer: "PreTrainedTokenizerBase",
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
            tokenizer,
            needs_answer=harness.needs_answer,
            setting=setting,
            report=report,
            tools=None if harness.ignores_tools else episode_kind(harness.config).tool_schemas(),
        )
    if check_row := harness.scorer.check_row:
        for problem in problems:
            with naming(f"{source_name(source, setting)}, row {problem.index}"):
                check_row(problem.row)
    return problems
