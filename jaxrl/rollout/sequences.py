"""Builds a sequence of several turns."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from jaxrl.data.types import Message
from jaxrl.samplers.types import Reply, Sequence


def joined(
    before: Sequence, given: np.ndarray, messages: list[Message], after: Sequence, temperature: float
) -> Sequence:
    """One sequence of `before`, the `given` tokens, and the turn that was sampled after them.

    `messages` are what `given` was rendered from, if any. `temperature` is the run's.
    """

    def join(first: np.ndarray, filler: ArrayLike, last: np.ndarray) -> np.ndarray:
        parts = [first, np.broadcast_to(filler, len(given)), last]
        return np.concatenate(parts, dtype=first.dtype, casting="unsafe")

    routes = None
    if before.routes is not None and after.routes is not None:
        routes = np.concatenate([before.routes, after.routes[len(before.routes) :]])
    temperatures = None
    if before.temperatures is not None or after.temperatures is not None:
        temperatures = join(_temperatures(before, temperature), temperature, _temperatures(after, temperature))
    start = len(before.response)
    reply = Reply(
        start, start + len(given), before.ends_with_stop_token, before.finish_reason == "stop", tuple(messages)
    )
    return Sequence(
        prompt=before.prompt,
        response=join(before.response, given, after.response),
        logprobs=join(before.logprobs, 0, after.logprobs),
        loss_mask=join(before.loss_mask, False, after.loss_mask),
        versions=join(before.versions, after.versions[0], after.versions),
        finish_reason=after.finish_reason,
        routes=routes,
        temperatures=temperatures,
        stop_string=after.stop_string,
        replies=(*before.replies, reply),
    )


def cut_off(sequence: Sequence) -> Sequence:
    """The sequence of an episode that asked for another turn, and had no room."""
    return dataclasses.replace(sequence, finish_reason="length", stop_string=None, budget_spent=True)


def _temperatures(sequence: Sequence, of_run: float) -> np.ndarray:
    if sequence.temperatures is not None:
        return sequence.temperatures
    return np.full(len(sequence.response), of_run, np.float32)
