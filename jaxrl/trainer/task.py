"""A run's task: its problems, its episode and its reward, for training and for evaluation."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxrl.config import Config, EvalConfig, EvalSet, RewardConfig, RolloutConfig
from jaxrl.config.values import FunctionSpec, is_user_function
from jaxrl.data.problems import load_problems
from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.store import Problems
from jaxrl.rewards.scoring import Scorer
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes import episode_kind
from jaxrl.rollout.groups import GroupRunner
from jaxrl.rollout.types import Episode
from jaxrl.samplers.types import Sampler, Sampling
from jaxrl.trainer.evaluation import Evaluation, Evaluator
from jaxrl.user_code import file_of

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Harness:
    """How problems are attempted and scored. Training has one, and evaluation another."""

    episode: Episode
    scorer: Scorer
    sampling: Sampling
    concurrency: int  # of the reward
    rollout: RolloutConfig

    def runner(self, sampler: Sampler, chat: Chat, samples: int) -> GroupRunner:
        return GroupRunner(
            sampler,
            self.scorer,
            chat,
            self.sampling,
            samples,
            self.episode,
            self.concurrency,
            timeout=self.rollout.episode_timeout,
            most_timed=self.rollout.prompts_per_step * self.rollout.samples_per_prompt,
        )


@dataclass(frozen=True)
class HeldOutSet:
    """The problems of `data.eval`, or of an entry of `eval.sets`."""

    name: str  # empty for `data.eval`
    problems: Problems
    samples: int  # for each problem
    max_problems: int  # 0 for all

    @property
    def setting(self) -> str:
        return _setting_of(self.name)


def start_harnesses(config: Config, cleanup: ExitStack) -> tuple[Harness, Harness]:
    """Loads the rewards and the episode. Returns training's harness and evaluation's, which `cleanup` closes."""
    kind = episode_kind(config)
    episode = kind.load()  # before the rewards, which stay in this process if they may share state with it
    scorer, eval_scorer = _start_scorers(config, cleanup)
    rollout = config.rollout
    sampling = Sampling(rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k)
    training = Harness(episode, scorer, sampling, config.reward.concurrency, rollout)
    evaluation = dataclasses.replace(
        training, episode=kind.load(evaluating=True), scorer=eval_scorer, sampling=_eval_sampling(rollout, config.eval)
    )
    return training, evaluation


def has_evaluation(config: Config) -> bool:
    """Whether the run evaluates at all. An empty `data.eval` turns off `eval.sets` too."""
    return bool(config.data.eval)


def load_held_out_sets(
    config: Config, tokenizer: "PreTrainedTokenizerBase", *, needs_answer: bool
) -> Iterator[HeldOutSet]:
    if not has_evaluation(config):
        return
    unnamed = EvalSet(config.data.eval, config.data.prompt_key, config.data.answer_key)
    named = {name: EvalSet.of(entry) for name, entry in config.eval.sets.items()}
    for name, entry in {"": unnamed, **named}.items():
        data = dataclasses.replace(config.data, prompt_key=entry.prompt_key, answer_key=entry.answer_key)
        problems = load_problems(
            entry.source, "test", data, tokenizer, needs_answer=needs_answer, setting=_setting_of(name)
        )
        samples = entry.samples_per_prompt or config.eval.samples_per_prompt
        max_problems = config.eval.max_problems if entry.max_problems is None else entry.max_problems
        yield HeldOutSet(name, problems, samples, max_problems)


def make_chat(config: Config, tokenizer: "PreTrainedTokenizerBase") -> Chat:
    """Returns what renders an episode's later turns. Refuses a chat template that the episode cannot use."""
    replies = dataclasses.replace(config.data, prompt_template="{prompt}")  # A reply is no question to be wrapped.
    chat = Chat(tokenizer, PromptRenderer(replies, tokenizer))
    episode_kind(config).check_chat(chat)
    return chat


def make_evaluator(sets: list[HeldOutSet], harness: Harness, sampler: Sampler, chat: Chat, seed: int) -> Evaluator:
    evaluations = [
        Evaluation(each.name, harness.runner(sampler, chat, each.samples), each.problems[: each.max_problems or None])
        for each in sets
    ]
    return Evaluator(evaluations, seed)


def _start_scorers(config: Config, cleanup: ExitStack) -> tuple[Scorer, Scorer]:
    """Returns training's scorer and evaluation's, which may be the same."""

    def start(reward: RewardConfig, other: FunctionSpec) -> Scorer:
        file = file_of(other) if is_user_function(other) else None
        return cleanup.enter_context(closing(Scorer(reward, [file] if file else [])))

    if config.eval.reward == "" or not has_evaluation(config):
        scorer = cleanup.enter_context(closing(Scorer(config.reward)))
        return scorer, scorer
    eval_reward = dataclasses.replace(config.reward, name=config.eval.reward, args=config.eval.reward_args)
    return start(config.reward, eval_reward.name), start(eval_reward, config.reward.name)


def _eval_sampling(rollout: RolloutConfig, own: EvalConfig) -> Sampling:
    """A setting that `eval` leaves unset follows `rollout`."""
    return Sampling(
        max_new_tokens=rollout.max_new_tokens if own.max_new_tokens is None else own.max_new_tokens,
        temperature=rollout.temperature if own.temperature is None else own.temperature,
        top_p=rollout.top_p if own.top_p is None else own.top_p,
        top_k=rollout.top_k if own.top_k is None else own.top_k,
    )


def _setting_of(set_name: str) -> str:
    return f"eval.sets.{set_name}" if set_name else "data.eval"
