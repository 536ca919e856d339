"""The episodes and the rewards of a run's tasks and of its held-out sets."""

import dataclasses
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from jaxrl.config import Config, EvalConfig, RewardConfig, RolloutConfig
from jaxrl.config.tasks import entry_of, held_out_configs, task_configs
from jaxrl.config.values import is_user_function
from jaxrl.data.prompts import PromptRenderer
from jaxrl.errors import naming
from jaxrl.rewards.building import is_same_reward, user_files
from jaxrl.rewards.scoring import Scorer
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes import episode_kind
from jaxrl.rollout.groups import GroupRunner
from jaxrl.rollout.types import Episode
from jaxrl.samplers.types import Sampler, Sampling
from jaxrl.trainer.prompting import Prompting


@dataclass(frozen=True)
class Harness:
    """How the problems of one task, or of one held-out set, are attempted and scored."""

    config: Config  # its own
    entry: str  # its key in `tasks` or `eval.sets`, for messages; empty for the run's own
    episode: Episode
    scorer: Scorer
    sampling: Sampling
    samples: int  # for each problem

    @property
    def needs_answer(self) -> bool | None:
        """Whether rows need a label. None where that depends on whether the user's episode returns the reward."""
        if not self.scorer.needs_answer or episode_kind(self.config).returns_reward:
            return False
        return None if is_user_function(self.config.rollout.episode) else True

    def make_chat(self, prompting: Prompting) -> Chat:
        """Returns what renders an episode's later turns. Refuses a chat template that the episode cannot use."""
        replies = dataclasses.replace(self.config.data, prompt_template="{prompt}")  # A reply is no question to wrap.
        with naming(self.entry):
            renderer = PromptRenderer(replies, prompting.tokenizer, prompting.now)
            chat = Chat(prompting.tokenizer, renderer, prompting.vocab_size)
            episode_kind(self.config).check_chat(chat)
        return chat

    def runner(self, sampler: Sampler, chat: Chat) -> GroupRunner:
        rollout = self.config.rollout
        return GroupRunner(
            sampler,
            self.scorer,
            chat,
            self.sampling,
            self.samples,
            self.episode,
            self.config.reward.concurrency,
            timeout=rollout.episode_timeout,
            most_timed=rollout.prompts_per_step * rollout.samples_per_prompt,
        )


Harnesses = dict[str, Harness]  # by the name of the task or the set


def start_harnesses(config: Config, cleanup: ExitStack, *, training: bool = True) -> tuple[Harnesses, Harnesses]:
    """Returns the tasks' harnesses and the held-out sets'. `cleanup` closes their rewards."""
    tasks = task_configs(config) if training else {}
    held_out = held_out_configs(config)
    uses = [(name, own, False) for name, own in tasks.items()] + [(name, own, True) for name, own in held_out.items()]
    # All episodes come first, since a reward stays in this process if it may share state with one.
    episodes = []
    for name, own, evaluating in uses:
        with naming(entry_of(config, name)):
            episodes.append(episode_kind(own).load(evaluating=evaluating))
    scorers = _Scorers((own.reward for _, own, _ in uses), cleanup)
    harnesses: tuple[Harnesses, Harnesses] = ({}, {})
    for (name, own, evaluating), episode in zip(uses, episodes, strict=True):
        entry = entry_of(config, name)
        with naming(entry):
            scorer = scorers.of(own.reward)
        sampling = _sampling(own.rollout, own.eval if evaluating else EvalConfig())
        samples = (own.eval if evaluating else own.rollout).samples_per_prompt
        harnesses[evaluating][name] = Harness(own, entry, episode, scorer, sampling, samples)
    return harnesses


class _Scorers:
    """Starts one scorer for each different reward, so that tasks with the same one share its workers and its state."""

    def __init__(self, rewards: Iterable[RewardConfig], cleanup: ExitStack) -> None:
        self._rewards = list(rewards)
        self._cleanup = cleanup
        self._started: list[tuple[RewardConfig, Scorer]] = []

    def of(self, reward: RewardConfig) -> Scorer:
        for other, scorer in self._started:
            if is_same_reward(reward, other):
                return scorer
        files = [file for other in self._rewards if not is_same_reward(reward, other) for file in user_files(other)]
        scorer = self._cleanup.enter_context(closing(Scorer(reward, files)))
        self._started.append((reward, scorer))
        return scorer


def _sampling(rollout: RolloutConfig, own: EvalConfig) -> Sampling:
    """A setting that `own` leaves unset follows `rollout`."""
    return Sampling(
        max_new_tokens=rollout.max_new_tokens if own.max_new_tokens is None else own.max_new_tokens,
        temperature=rollout.temperature if own.temperature is None else own.temperature,
        top_p=rollout.top_p if own.top_p is None else own.top_p,
        top_k=rollout.top_k if own.top_k is None else own.top_k,
    )
