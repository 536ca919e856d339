"""Reads and checks all that a run needs, before anything is loaded onto a device or compiled."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, Literal

import jax

from jaxrl.config import Config, DataConfig, EvalSet, RewardConfig
from jaxrl.config.validation import config_warnings
from jaxrl.config.values import DataSource
from jaxrl.data.problems import Problems, load_problems
from jaxrl.data.prompts import PromptRenderer
from jaxrl.errors import UserError
from jaxrl.kernels import grouped
from jaxrl.learner.auxiliary import check_auxiliary
from jaxrl.learner.objectives import check_objective
from jaxrl.planning import shapes
from jaxrl.rewards.scoring import Scorer
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes import load_episode
from jaxrl.rollout.groups import GroupRunner
from jaxrl.rollout.limits import limits
from jaxrl.runs.resume import describe_run
from jaxrl.samplers.types import Sampler, Sampling
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.evaluation import Evaluation, Evaluator

log = logging.getLogger("jaxrl")

_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k")


class Setup:
    """`cleanup` stops the reward processes."""

    def __init__(self, config: Config, base: BaseModel, cleanup: AsyncExitStack, *, training: bool) -> None:
        self.config, self._cleanup = config, cleanup
        self._start_rewards()  # first, so that a mistake in one costs no download
        self._check_model(base, training=training)
        self._load_data(training=training)
        self._prepare_episodes()
        data = self.problems.fingerprint if self.problems else ""
        self.description = describe_run(config, self.source.fingerprint(), data)

    def runner(self, sampler: Sampler) -> GroupRunner:
        rollout = self.config.rollout
        sampling = Sampling(**{name: getattr(rollout, name) for name in _SAMPLING})
        samples, concurrency = rollout.samples_per_prompt, self.config.reward.concurrency
        return GroupRunner(
            sampler, self._scorer, self._chat, sampling, samples, self._episode, concurrency, rollout.episode_timeout
        )

    def evaluator(self, sampler: Sampler) -> Evaluator | None:
        config, runner = self.config.eval, self.runner(sampler)
        own = {name: value for name in _SAMPLING if (value := getattr(config, name)) is not None}
        sampling, episode = (
            dataclasses.replace(runner.sampling, **own),
            load_episode(self.config, self.limits, evaluating=True),
        )
        sets = []
        for name, (entry, problems) in self._held_out.items():
            samples = entry.samples_per_prompt or config.samples_per_prompt
            most = config.max_problems if entry.max_problems is None else entry.max_problems
            runner = dataclasses.replace(
                runner, scorer=self._eval_scorer, sampling=sampling, samples=samples, episode=episode
            )
            sets.append(Evaluation(name, runner, problems[: most or None]))
        return Evaluator(sets, self.config.seed) if sets else None

    def announce(self) -> None:
        arch, layout = self.model.arch, self.model.layout
        mesh = ", ".join(f"{axis} {size}" for axis, size in layout.mesh.shape.items())
        kernels = f"attention: {self.model.family.attention_kernel}"
        if arch.experts:
            kernels += f"; experts: {grouped.KERNEL_NAMES[layout.platform]}"
        log.info(
            "Model: %s (%s, %s). Kernels: %s.", self.config.model.path, arch.family, self.config.model.dtype, kernels
        )
        log.info(
            "Devices: %d x %s on %d host(s). Mesh: %s.", layout.mesh.size, layout.platform, jax.process_count(), mesh
        )
        sizes = {name: math.prod(weight.shape) for name, weight in self.model.weights.items()}
        trained = sum(size for name, size in sizes.items() if self.model.is_trained(name))
        log.info("Parameters: %s", f"{sum(sizes.values()):,}, of which {trained:,} are trained.")
        example = self.tokenizer.decode(self._loaded[0][0].tokens.tolist())
        log.info("A prompt, as the model sees it:\n%s", example)
        for name, (_, held_out) in self._held_out.items() if self.problems else ():
            held_out.prompts.warn_if_trained_on(self.problems.prompts, f"eval.sets.{name}" if name else "data.eval")
        for warning in config_warnings(self.config):
            log.warning(warning)
        if self.config.reward.name == "dapo_math" and "answer:" not in example.lower():
            log.warning("dapo_math needs an `Answer:` line, but this prompt asks for none. Set data.prompt_template.")
        if self.config.rollout.episode == "calculator" and "<calc>" not in example:
            log.warning("This prompt does not tell the model about `<calc>`. Set data.system_prompt.")

    def _start_rewards(self) -> None:
        config = self.config
        self._scorer = self._eval_scorer = self._start_scorer(config.reward)
        if config.eval.reward and config.data.eval:
            own = dataclasses.replace(config.reward, name=config.eval.reward, args=config.eval.reward_args)
            self._eval_scorer = self._start_scorer(own)

    def _check_model(self, base: BaseModel, *, training: bool) -> None:
        self.source, self.model = base.source, base.model
        self.source.check(self.model.weights)
        self.tokenizer = self.source.tokenizer()
        self.stop_tokens = self._stop_tokens()
        if training:
            check_objective(self.config)
            check_auxiliary(self.model, self.config, self.tokenizer.get_vocab())

    def _load_data(self, *, training: bool) -> None:
        config = self.config
        self.problems: Any = self._load(config.data.train, "train", config.data) if training else None
        self._held_out = {
            name: (entry, self._load(entry.source, "test", self._data_of(name, entry), name))
            for name, entry in self._eval_sets().items()
        }
        self._loaded: list[Problems] = [
            *filter(None, [self.problems]),
            *(problems for _, problems in self._held_out.values()),
        ]
        self.longest_prompt = max(problems.longest_prompt for problems in self._loaded)
        self.limits = shapes.sampling_limits(config, self.model.arch, self.longest_prompt)

    def _prepare_episodes(self) -> None:
        config = self.config
        replies = dataclasses.replace(config.data, prompt_template="{prompt}")
        self._chat = Chat(self.tokenizer, PromptRenderer(replies, self.tokenizer).render)
        self._episode = load_episode(config, limits(config, self.longest_prompt))
        if config.rollout.episode == "calculator":
            _ = self._chat.around_reply  # refuses a template that cannot show a second turn

    def _start_scorer(self, config: RewardConfig) -> Scorer:
        scorer = Scorer(config)
        self._cleanup.callback(scorer.close)
        return scorer

    def _eval_sets(self) -> dict[str, EvalSet]:
        """`data.eval` has no name, and turns all of them off if it is empty."""
        named = {name: EvalSet.of(entry) for name, entry in self.config.eval.sets.items()}
        return {"": EvalSet(self.config.data.eval), **named} if self.config.data.eval else {}

    def _data_of(self, name: str, entry: EvalSet) -> DataConfig:
        data = self.config.data
        return dataclasses.replace(data, prompt_key=entry.prompt_key, answer_key=entry.answer_key) if name else data

    def _load(self, source: DataSource, split: Literal["train", "test"], data: DataConfig, name: str = "") -> Problems:
        scorer = self._scorer if split == "train" else self._eval_scorer
        setting = f"eval.sets.{name}" if name else None
        return load_problems(source, split, data, self.tokenizer, needs_answer=scorer.needs_answer, setting=setting)

    def _stop_tokens(self) -> tuple[int, ...]:
        ids = self.source.end_tokens() | {self.tokenizer.eos_token_id}
        for token in map(str, self.config.rollout.stop_tokens):
            found: Sequence[int] = (
                [int(token)] if token.isdecimal() else self.tokenizer.encode(token, add_special_tokens=False)
            )
            if len(found) != 1 or found[0] >= self.model.arch.vocab:
                raise UserError(f"rollout.stop_tokens: {token!r} is not one token of this model.")
            ids.add(found[0])
        return tuple(sorted(ids - {None}))
