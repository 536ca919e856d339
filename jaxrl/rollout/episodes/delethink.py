"""The Markovian thinker (arXiv 2510.06557): reasoning in chunks, each of which sees only part of the trace."""

from functools import partial

import numpy as np

from jaxrl.config import DelethinkConfig
from jaxrl.data.types import Problem
from jaxrl.errors import UserError
from jaxrl.rollout.episodes.kind import EpisodeKind
from jaxrl.rollout.turns import Turns
from jaxrl.rollout.types import Episode, Limits, Trajectory
from jaxrl.samplers.types import Sequence


async def delethink(sampler: Turns, problem: Problem, config: DelethinkConfig, most_chunks: int) -> Trajectory:
    """Samples chunks until one stops. Each continues the prompt and a carry, which is the trace's head and tail."""
    room = _room_for_carry_and_chunk(config, sampler.max_new_tokens, len(problem.tokens))
    carry = np.zeros(0, np.int32)
    chunks: list[Sequence] = []
    while True:
        chunk = await sampler.generate(np.concatenate([problem.tokens, carry]), room - len(carry))
        chunks.append(chunk)
        seen = np.concatenate([carry, chunk.response])
        if chunk.finish_reason == "stop" or len(chunks) == most_chunks:
            trace = np.concatenate([each.response for each in chunks])
            return Trajectory(tuple(chunks), shown=trace if config.reward_sees == "trace" else seen)
        carry = np.concatenate([seen[: config.keep_head], seen[len(seen) - config.keep_tail :]])


def _room_for_carry_and_chunk(config: DelethinkConfig, max_new_tokens: int, prompt: int) -> int:
    return max_new_tokens - prompt if config.budget == "context" else max_new_tokens


class Delethink(EpisodeKind):
    own_settings = ("delethink.",)
    can_be_shortened = False  # The carry would have to shrink too.

    def load(self, *, evaluating: bool = False) -> Episode:
        self.refuse_arguments()
        own = self.config.delethink
        most_chunks = (self.config.eval.chunks or own.chunks) if evaluating else own.chunks
        return partial(delethink, config=own, most_chunks=most_chunks)

    def limits(self, prompt: int, *, evaluating: bool = False) -> Limits:
        chunks = self._most_chunks(evaluating=evaluating)
        carry = self._carry(evaluating=evaluating)
        first = _room_for_carry_and_chunk(self.config.delethink, self.max_new_tokens(evaluating=evaluating), prompt)
        later = max(0, first - carry)
        budget = first + (chunks - 1) * later
        return Limits(prompt=prompt + carry, sequence=prompt + first, sequences=chunks, budget=budget)

    def length_setting(self) -> str:
        return f"delethink.chunks={self.config.delethink.chunks}"

    def check_settings(self) -> None:
        carry = self._carry(evaluating=True)
        context = self._smallest_context()
        if carry >= context:
            raise UserError(
                f"delethink.keep_head + delethink.keep_tail ({carry}) must be less than a chunk's context, "
                f"max_new_tokens ({context}), or later chunks have no room to think."
            )

    def check_unused(self) -> None:
        if self.config.eval.chunks is not None:
            raise UserError("eval.chunks needs rollout.episode=delethink.")

    def check_prompts(self, longest: int) -> None:
        carry = self._carry(evaluating=True)
        context = self._smallest_context()
        if self.config.delethink.budget == "context" and longest + carry >= context:
            raise UserError(
                f"With delethink.budget=context, the longest prompt ({longest} tokens) and the carry "
                f"({carry}) leave no room in max_new_tokens ({context}). Lower data.max_prompt_tokens."
            )

    def _most_chunks(self, *, evaluating: bool) -> int:
        training = self.config.delethink.chunks
        return max(training, self.config.eval.chunks or 0) if evaluating else training

    def _carry(self, *, evaluating: bool) -> int:
        """The most tokens that one chunk hands to the next."""
        own = self.config.delethink
        return own.keep_head + own.keep_tail if self._most_chunks(evaluating=evaluating) > 1 else 0

    def _smallest_context(self) -> int:
        """The smaller of training's and evaluation's `max_new_tokens`."""
        training = self.config.rollout.max_new_tokens
        return min(training, self.config.eval.max_new_tokens or training)
