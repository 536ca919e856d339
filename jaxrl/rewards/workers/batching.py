"""Sends a worker several responses at once, for a reward so quick that a message costs more than a call."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from jaxrl.rewards.types import Response, Score

_LARGEST_BATCH = 8  # With more, a few workers would take all of `reward.concurrency`, and then wait for the trainer.

ScoreBatch = Callable[[list[Response], float], Awaitable[list[Score]]]  # given the seconds that it may take


class Batcher:
    """Responses that are waiting for one of `workers` go together. None waits for company.

    A batch has the time of one call. If it fails in any way, each of its responses is tried alone.
    """

    def __init__(self, score_batch: ScoreBatch, workers: int) -> None:
        self._score_batch = score_batch
        self._workers = workers
        self._waiting: deque[tuple[Response, asyncio.Future[Score | None]]] = deque()
        self._senders: set[asyncio.Task[None]] = set()

    async def score(self, response: Response, timeout: float) -> Score:
        result: asyncio.Future[Score | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((response, result))
        self._senders = {sender for sender in self._senders if not sender.done()}
        if len(self._senders) < self._workers:
            self._senders.add(asyncio.create_task(self._send(timeout)))
        return await result or (await self._score_batch([response], timeout))[0]

    async def close(self) -> None:
        for sender in self._senders:
            sender.cancel()
        await asyncio.gather(*self._senders, return_exceptions=True)

    async def _send(self, timeout: float) -> None:
        while self._waiting:
            share = min(_LARGEST_BATCH, math.ceil(len(self._waiting) / self._workers))
            taken = [self._waiting.popleft() for _ in range(share)]
            batch = [(response, result) for response, result in taken if not result.cancelled()]
            if not batch:
                continue
            scores: list[Score] | list[None] = [None] * len(batch)
            try:
                scores = await self._score_batch([response for response, _ in batch], timeout)
            except Exception as error:
                if len(batch) == 1:
                    with suppress(asyncio.InvalidStateError):  # Its caller has been cancelled.
                        batch[0][1].set_exception(error)
            for (_, result), score in zip(batch, scores, strict=True):
                if not result.done():
                    result.set_result(score)
