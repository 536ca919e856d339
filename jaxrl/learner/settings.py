"""The settings that the train step is compiled for, and which extra passes they call for."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from jaxrl.config import (
    AlgorithmConfig,
    Config,
    CriticConfig,
    DistillConfig,
    ImportanceConfig,
    KLConfig,
    OptimizerConfig,
)
from jaxrl.learner import objectives
from jaxrl.rollout.limits import limits


@dataclass(frozen=True)
class StepSettings:
    """What the train step reads of a run's config. Static under `jit`."""

    algorithm: AlgorithmConfig
    importance: ImportanceConfig  # its level is never `auto`
    kl: KLConfig
    distill: DistillConfig
    critic: CriticConfig
    optimizer: OptimizerConfig
    offload_optimizer: bool
    supervised: bool  # the loss is the targets' cross-entropy
    temperature: float  # for tokens that have none of their own
    samples_per_prompt: int
    token_budget: int  # most response tokens in a trajectory
    max_sequences: int  # in a trajectory

    @staticmethod
    def of(config: Config) -> "StepSettings":
        longest = limits(config, 0)
        return StepSettings(
            algorithm=config.algorithm,
            importance=dataclasses.replace(config.importance, level=importance_level(config)),
            kl=config.kl,
            distill=config.distill,
            critic=config.critic,
            optimizer=config.optimizer,
            offload_optimizer=config.memory.offload_optimizer,
            supervised=config.sft.enabled,
            temperature=config.rollout.temperature,
            samples_per_prompt=config.rollout.samples_per_prompt,
            token_budget=longest.budget,
            max_sequences=longest.sequences,
        )

    @property
    def kl_in_reward(self) -> bool:
        return self.kl.coef > 0 and self.kl.placement == "reward"

    @property
    def per_token_advantages(self) -> bool:
        """Whether advantages are computed on the devices for each token, and not on the host for each trajectory."""
        return self.critic.enabled or self.algorithm.whiten or self.kl_in_reward

    @property
    def rejects_tokens(self) -> bool:
        """Whether tokens whose importance weight is out of bounds leave the loss."""
        return self.importance.level != "none" and self.importance.action == "mask"

    @property
    def loss_is_per_token(self) -> bool:
        """Whether each token's gradient depends on no other token's log-probability."""
        if self.supervised:
            return True
        weighs_by_rejections = self.rejects_tokens and self.algorithm.reduction == "trajectory_mean"
        return (
            self.algorithm.objective in objectives.PER_TOKEN
            and self.importance.level in ("none", "token")
            and not weighs_by_rejections
        )

    @property
    def counts_rejections_first(self) -> bool:
        """Whether rejected tokens must be counted before the train step.

        Under `trajectory_mean`, a trajectory's weight depends on how many of its tokens are kept, and its sequences
        may lie in different micro-batches.
        """
        return self.rejects_tokens and self.algorithm.reduction == "trajectory_mean" and self.max_sequences > 1

    @property
    def needs_old_logprobs_first(self) -> bool:
        """Whether even a step's first update needs a separate pass for the old log-probabilities."""
        return self.kl_in_reward or self.counts_rejections_first

    @property
    def prepared_fields(self) -> list[str]:
        """The optional fields of a `MicroBatch` that are filled in before the train step."""
        updates = self.algorithm.mini_batches * self.algorithm.epochs
        needed = {
            "old_logprobs": updates > 1 or self.needs_old_logprobs_first,
            "reference_logprobs": self.kl.coef > 0 and self.kl.estimator != "exact",
            "teacher_logprobs": bool(self.distill.teacher) and self.distill.estimator != "exact",
            "old_values": self.critic.enabled,
            "returns": self.critic.enabled,
            "advantages": self.per_token_advantages,
        }
        return [name for name in needed if needed[name]]


def importance_level(config: Config) -> Literal["none", "token", "sequence", "product"]:
    """`importance.level`, with `auto` resolved: `token` if responses may be stale or another `importance.*` is set."""
    if config.importance.level != "auto":
        return config.importance.level
    if config.rollout.max_staleness or config.importance != ImportanceConfig():
        return "token"
    return "none"


def needs_every_response(config: Config) -> bool:
    """Whether responses with an advantage of 0 must go through the model.

    If not, they add nothing to the loss but their length, which goes into its divisor.
    """
    algorithm = config.algorithm
    has_other_terms = config.kl.coef or algorithm.entropy_coef or config.distill.teacher or config.critic.enabled
    return bool(
        has_other_terms
        or algorithm.whiten
        or algorithm.objective not in objectives.BUILT_IN
        or StepSettings.of(config).rejects_tokens
    )
