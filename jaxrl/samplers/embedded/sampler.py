"""The host half of the embedded sampler: a queue of requests, served by slots that are refilled as they finish.

It repeats exactly. Devices move only when every episode is waiting, requests are admitted in the order of their
keys, and a token's randomness comes from its request's key and its position, never from its slot.
"""

import asyncio
import hashlib
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxrl.errors import UserError
from jaxrl.models.transformer import Rows
from jaxrl.samplers.embedded.decoder import IDLE, SLOT_TYPES, Burst, DecoderSpec, Slots
from jaxrl.samplers.types import Sampler, Sampling, Sequence, T


@dataclass
class _Request:
    prompt: np.ndarray
    sampling: Sampling
    key: tuple[int, ...]
    done: asyncio.Future[Sequence]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)

    def slot(self) -> Slots:
        """The prompt's last token is not prefilled but decoded, so that prefill needs no head."""
        sampling, made = self.sampling, len(self.tokens)
        seed = np.frombuffer(hashlib.blake2b(repr(tuple(map(int, self.key))).encode(), digest_size=8).digest(), "<u4")
        token = self.tokens[-1] if made else self.prompt[-1]
        position, remaining = len(self.prompt) - 1 + made, sampling.max_new_tokens - made
        return Slots(token, position, remaining, seed, sampling.temperature, sampling.top_k, sampling.top_p)


class EmbeddedSampler(Sampler):
    def __init__(self, call: Any, spec: DecoderSpec) -> None:
        self._call, self._spec = call, spec
        self._version: int | None = None
        self._arrivals: list[_Request] = []
        self._queue: deque[_Request] = deque()
        self._slots: list[_Request | None] = [None] * spec.slots
        self._staged: dict[bytes, np.ndarray] = {}  # each staged prompt's places in the staging area
        self._staged_routes: np.ndarray | None = None
        self._episodes = 0
        self._changed = asyncio.Event()
        self._server: asyncio.Task[None] | None = None

    async def publish(self, version: int) -> None:
        self._staged = {}
        if version != self._version:
            await self._call("publish")
            self._version = version

    def start(self, episode: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def finished(_: Any) -> None:
            self._episodes -= 1
            self._changed.set()

        self._episodes += 1
        task = asyncio.create_task(episode)
        task.add_done_callback(finished)
        return task

    async def generate(self, prompt: np.ndarray, sampling: Sampling, key: tuple[int, ...]) -> Sequence:
        spec = self._spec
        if not (
            0 < len(prompt) <= spec.longest_prompt
            and 0 < sampling.max_new_tokens <= spec.longest_sequence - len(prompt)
        ):
            raise UserError(
                f"A request of {len(prompt)} + {sampling.max_new_tokens} tokens does not fit the sampler, which "
                f"takes prompts of {spec.longest_prompt} tokens and sequences of {spec.longest_sequence}."
            )
        request = _Request(np.asarray(prompt, np.int32), sampling, key, asyncio.get_running_loop().create_future())
        self._arrivals.append(request)
        self._changed.set()
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return await request.done

    def _waiting(self) -> list[_Request]:
        return [r for r in (*self._arrivals, *self._queue, *self._slots) if r and not r.done.done()]

    async def _serve(self) -> None:
        try:
            while waiting := self._waiting():
                if len(waiting) < self._episodes:
                    self._changed.clear()
                    await self._changed.wait()
                    continue
                await self._admit()
                await self._decode()
        except Exception as error:
            for request in self._waiting():
                request.done.set_exception(error)

    async def _admit(self) -> None:
        self._queue.extend(sorted(self._arrivals, key=lambda request: request.key))
        self._arrivals = []
        free = deque(i for i, request in enumerate(self._slots) if request is None or request.done.done())
        while free and self._queue:
            if self._queue[0].prompt.tobytes() not in self._staged:
                await self._prefill()
            sources = np.full((self._spec.slots, self._spec.longest_prompt), -1, np.int32)
            while free and self._queue and (places := self._staged.get(self._queue[0].prompt.tobytes())) is not None:
                slot, request = free.popleft(), self._queue.popleft()
                self._slots[slot], sources[slot, : len(places)] = request, places
                if self._staged_routes is not None:
                    request.routes.append(self._staged_routes[places])
            await self._call("decoder.admit", sources)

    async def _prefill(self) -> None:
        """Stages as many of the next prompts as fit. A group's requests are adjacent, so each is encoded once."""
        spec = self._spec
        rows, used = Rows.padding((spec.rows, spec.prefill_row), spec.vocab), np.zeros(spec.rows, int)
        previous = [np.zeros(0, int)] * spec.rows  # the places of each row's latest prompt
        self._staged = {}
        for request in self._queue:
            name, tokens, row = request.prompt.tobytes(), request.prompt[:-1], used.argmin()
            if name in self._staged:
                continue
            # A beginning in common with the prompt before, such as a system message, is not repeated.
            shared = previous[row][: len(tokens) if spec.share_prefixes else 0]
            shared = shared[np.logical_and.accumulate(rows.tokens[row, shared] == tokens[: len(shared)])]
            end = used[row] + len(tokens) - len(shared)
            if end > spec.prefill_row:
                break
            places = previous[row] = np.concatenate([shared, np.arange(used[row], end)])
            rows.tokens[row, places], rows.positions[row, places] = tokens, np.arange(len(tokens))
            rows.visible_until[row, places], used[row] = end - 1, end
            self._staged[name] = row * spec.prefill_row + places
        self._staged_routes = await self._call("decoder.prefill", Rows(*(x.reshape(-1) for x in rows[:3])))

    async def _decode(self) -> None:
        entries = [request.slot() if request and not request.done.done() else IDLE for request in self._slots]
        slots = Slots(
            *(np.array(column, kind) for column, kind in zip(zip(*entries, strict=True), SLOT_TYPES, strict=True))
        )
        # An admission costs a pass over the cache, so wait until it fills a fair share of the slots.
        pause_at = self._spec.slots - max(1, self._spec.slots // 8) if self._queue else 0
        burst: Burst = await self._call("decoder.decode", slots, pause_at)
        for slot, request in enumerate(self._slots):
            if request and burst.counts[slot] and not request.done.done():
                self._extend(request, burst, slot)

    def _extend(self, request: _Request, burst: Burst, slot: int) -> None:
        new = (slice(burst.counts[slot]), slot)
        request.tokens += burst.tokens[new].tolist()
        request.logprobs += burst.logprobs[new].tolist()
        if burst.routes is not None:
            request.routes.append(burst.routes[new].copy())
        stopped, length = request.tokens[-1] in self._spec.stop_tokens, len(request.tokens)
        if stopped or length == request.sampling.max_new_tokens:
            sequence = Sequence(
                prompt=request.prompt,
                response=np.array(request.tokens, np.int32),
                logprobs=np.array(request.logprobs, np.float32),
                loss_mask=np.ones(length, bool),
                versions=np.full(length, self._version, np.int32),
                finish_reason="stop" if stopped else "length",
                routes=np.concatenate(request.routes) if request.routes else None,
            )
            request.done.set_result(sequence)
