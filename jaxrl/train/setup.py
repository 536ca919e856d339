"""Reads and checks all that a run needs, before anything is loaded onto a device or compiled."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal

import jax

from jaxrl.config import Config, RewardConfig
from jaxrl.data.problems import Problems, load_problems
from jaxrl.data.scoring import Scorer
from jaxrl.errors import UserError
from jaxrl.kernels import attention, grouped
from jaxrl.models.source import Source
from jaxrl.parallel.hosts import Call
from jaxrl.rollout.embedded import EmbeddedSampler
from jaxrl.rollout.groups import GroupRunner
from jaxrl.rollout.types import Sampling
from jaxrl.train import shapes
from jaxrl.train.evaluation import Evaluator
from jaxrl.train.resume import describe_run

log = logging.getLogger("jaxrl")


class Setup:
    """`cleanup` stops the reward processes."""

    def __init__(self, config: Config, call: Call, cleanup: ExitStack, *, training: bool) -> None:
        self.config, self._cleanup = config, cleanup
        scorer = self._scorer(config.reward)
        own_reward = dataclasses.replace(config.reward, name=config.eval.reward, args=config.eval.reward_args)
        eval_scorer = self._scorer(own_reward) if config.eval.reward and config.data.eval else scorer
        self.source = Source(config.model.path)
        self.model = shapes.build_model(config, self.source.arch)
        self.source.check(self.model.weights)
        self.tokenizer = self.source.tokenizer()

        self.problems: Any = self._load(config.data.train, "train", scorer) if training else None
        held_out = self._load(config.data.eval, "test", eval_scorer) if config.data.eval else None
        loaded = [problems for problems in (self.problems, held_out) if problems is not None]
        self.decoder = shapes.decoder_spec(
            config, self.model, max(p.longest_prompt for p in loaded), self._stop_tokens()
        )
        self.description = describe_run(
            config, self.source.fingerprint(), self.problems.fingerprint if self.problems else ""
        )
        self._example = self.tokenizer.decode(loaded[0][0].tokens.tolist())

        self.sampler = EmbeddedSampler(call, self.decoder)
        fields = [field.name for field in dataclasses.fields(Sampling)]
        sampling = Sampling(**{name: getattr(config.rollout, name) for name in fields})
        self.runner = GroupRunner(self.sampler, scorer, self.tokenizer, sampling, config.rollout.samples_per_prompt)
        self.evaluator = None
        if held_out is not None:
            own = {name: value for name in fields if (value := getattr(config.eval, name)) is not None}
            runner = GroupRunner(
                self.sampler,
                eval_scorer,
                self.tokenizer,
                dataclasses.replace(sampling, **own),
                config.eval.samples_per_prompt,
            )
            count = min(config.eval.max_problems or len(held_out), len(held_out))
            self.evaluator = Evaluator(runner, [held_out[i] for i in range(count)], config.seed)

    def announce(self) -> None:
        arch, layout = self.model.arch, self.model.layout
        mesh = ", ".join(f"{axis} {size}" for axis, size in layout.mesh.shape.items())
        kernels = f"attention: {attention.KERNELS[layout.platform].name}"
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
        log.info("A prompt, as the model sees it:\n%s", self._example)
        if self.config.reward.name == "dapo_math" and "answer:" not in self._example.lower():
            log.warning("dapo_math needs an `Answer:` line, but this prompt asks for none. Set data.prompt_template.")

    def _scorer(self, config: RewardConfig) -> Scorer:
        scorer = Scorer(config)
        self._cleanup.callback(scorer.close)
        return scorer

    def _load(self, source: str, split: Literal["train", "test"], scorer: Scorer) -> Problems:
        return load_problems(source, split, self.config.data, self.tokenizer, needs_answer=scorer.needs_answer)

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
