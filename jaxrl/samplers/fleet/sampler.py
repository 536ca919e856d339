"""The sampler whose tokens come from the fleet, and whose weights go to it through the store."""

import asyncio
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from jaxrl.config import SGLangConfig
from jaxrl.errors import Stopped
from jaxrl.samplers.fleet.client import Fleet
from jaxrl.samplers.fleet.member import Member
from jaxrl.samplers.fleet.routes import RouteReader
from jaxrl.samplers.fleet.server import Reply, Request, ServerFault, Unsuitable
from jaxrl.samplers.stop_strings import StopString, find_stop_string
from jaxrl.samplers.types import EpisodeFailed, Sampler, Sampling, Sequence
from jaxrl.weights.manager import StoreManager, error_text
from jaxrl_sglang.store import Manifest, StoreError, new_version

log = logging.getLogger("jaxrl")

_FEWEST_TOKENS_PER_PIECE = 32
_INCOMPLETE = "it returned no tokens, or not all their routes"

# Starts every host writing the policy's weights, given the store's URL and the version's name.
WriteWeights = Callable[[str, str], Awaitable[Future[Manifest]]]


@dataclass
class _Response:
    """A response so far, which may take several requests."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)  # of each request's new positions
    failed_on: list[Member] = field(default_factory=list)
    stop_string: StopString | None = None


class FleetSampler(Sampler):
    """Samples on SGLang servers, and hands them each version of the weights through the store.

    `replay` is given if routes are to be recorded.
    """

    def __init__(
        self,
        write_weights: WriteWeights,
        fleet: Fleet,
        store_manager: StoreManager,
        config: SGLangConfig,
        stop_tokens: tuple[int, ...],
        text_of: Callable[[np.ndarray], str],
        replay: RouteReader | None = None,
    ) -> None:
        self._write_weights = write_weights
        self._fleet = fleet
        self._store_manager = store_manager
        self._config = config
        self._stop_tokens = stop_tokens
        self._text_of = text_of
        self._replay = replay
        self._published = -1  # the newest version that has left the devices
        self._stored = -1  # the newest that is whole in the store
        self._step_of_version: dict[str, int] = {}  # by its name in the store
        self._syncs: set[asyncio.Task[None]] = set()
        self._pruning = asyncio.Lock()
        self._times: dict[str, float] = {}
        self._counts: Counter[str] = Counter()

    async def publish(self, version: int) -> None:
        """Returns once the weights have left the devices. They are stored and loaded in the background."""
        is_asleep = self._stored == version and self._fleet.desired.released  # colocated servers, after `release`
        if version == self._published and not is_asleep:
            return
        started = time.monotonic()
        name = new_version(version)
        await self.ready(self._published)
        self._stored = min(self._stored, version - 1)  # The first evaluation may go back to the untrained weights.
        writing = await self._write_weights(self._store_manager.url, name)
        self._published = version
        self._step_of_version[name] = version
        self._times["time/publish"] = time.monotonic() - started
        task = asyncio.create_task(self._sync(asyncio.wrap_future(writing), version, started))
        self._syncs.add(task)
        task.add_done_callback(self._syncs.discard)

    async def ready(self, version: int) -> None:
        await self._fleet.until(lambda: self._stored >= version)

    async def release(self) -> None:
        if self._config.colocate:
            await self._fleet.release_all()

    async def close(self) -> None:
        for task in self._syncs:
            task.cancel()
        await asyncio.gather(*self._syncs, return_exceptions=True)

    def take_metrics(self) -> dict[str, float | None]:
        counts = self._counts
        times = self._times
        self._counts = Counter()
        self._times = {}
        return {
            "time/publish": times.get("time/publish"),
            "time/sync": times.get("time/sync"),
            "time/sampler_idle": self._fleet.take_idle_time(),
            "fleet/servers": sum(member.joined for member in self._fleet.members.values()),
            "fleet/retries": counts["retries"],
            "fleet/interrupted": counts["interrupted"],
        }

    async def generate(self, prompt: np.ndarray, sampling: Sampling, key: tuple[int, ...]) -> Sequence:
        """Continues `prompt`. If new weights or a dead server end a request early, another carries on from there."""
        response = _Response()
        ticket = next(self._fleet.tickets)
        while not self._has_ended(response, sampling):
            async with self._fleet.dispatcher.place(key[:3], ticket, response.failed_on) as member:
                await self._sample_on(member, prompt, sampling, key, response)
        return self._sequence(prompt, response)

    async def generate_on(self, member: Member, prompt: np.ndarray, count: int) -> Sequence:
        """Has one server add `count` tokens to `prompt`, at temperature 1. Raises `ServerFault` if it fails."""
        request = Request(prompt.tolist(), Sampling(count), (), 0 if self._replay else None, ignore_eos=True)
        response = _Response()
        member.reserve()
        try:
            if not self._add_reply(response, request, await member.generate(request)):
                raise ServerFault(_INCOMPLETE)
        finally:
            member.unreserve()
        sequence = self._sequence(prompt, response)
        return dataclasses.replace(sequence, temperatures=np.ones_like(sequence.logprobs))

    def _sequence(self, prompt: np.ndarray, response: _Response) -> Sequence:
        tokens = response.tokens
        found = response.stop_string
        count = found.tokens if found else len(tokens)
        return Sequence(
            prompt=np.asarray(prompt, np.int32),
            response=np.array(tokens[:count], np.int32),
            logprobs=np.array(response.logprobs[:count], np.float32),
            loss_mask=np.ones(count, bool),
            versions=np.array(response.versions[:count], np.int32),
            finish_reason="stop" if found or tokens[-1] in self._stop_tokens else "length",
            routes=np.concatenate(response.routes)[: len(prompt) + count - 1] if response.routes else None,
            stop_string=found.string if found else None,
        )

    def _has_ended(self, response: _Response, sampling: Sampling) -> bool:
        tokens = response.tokens
        if not tokens:
            return False
        return bool(response.stop_string) or tokens[-1] in self._stop_tokens or len(tokens) == sampling.max_new_tokens

    async def _sample_on(
        self, member: Member, prompt: np.ndarray, sampling: Sampling, key: tuple[int, ...], response: _Response
    ) -> None:
        """Samples piece after piece in one place, so that `rollout.partial=false` keeps new weights from between."""
        tokens = response.tokens
        while True:
            checked = len(tokens)
            asked_for = _end_of_next_piece(checked, sampling)
            piece = dataclasses.replace(sampling, max_new_tokens=asked_for - checked)
            routes_from = sum(map(len, response.routes)) if self._replay else None
            request = Request([*prompt.tolist(), *tokens], piece, self._stop_tokens, routes_from, key=key)
            await self._extend(response, request, member)
            response.stop_string = find_stop_string(np.array(tokens, np.int32), sampling.stop, self._text_of, checked)
            if self._has_ended(response, sampling):
                return
            if checked < len(tokens) < asked_for:
                self._counts["interrupted"] += 1
            if len(tokens) < asked_for or not member.finishes_responses:
                return

    async def _extend(self, response: _Response, request: Request, member: Member) -> None:
        """Sends one request, and adds what it returns to `response`. A server's fault uses up a retry."""
        try:
            added = self._add_reply(response, request, await member.generate(request))
            # A server that is not current has been told to abort, and so may return nothing.
            if not added and member.current:
                raise ServerFault(_INCOMPLETE)
        except ServerFault as fault:
            if isinstance(fault, Unsuitable):
                member.report(fault)
            response.failed_on.append(member)
            if len(response.failed_on) > self._config.retries:
                raise EpisodeFailed(
                    f"a request failed {len(response.failed_on)} times (sglang.retries), "
                    f"last on {member.server.url}: {fault}"
                ) from None
            self._counts["retries"] += 1

    def _add_reply(self, response: _Response, request: Request, reply: Reply) -> bool:
        """Adds the reply's tokens to `response`, if it has any and all their routes. Returns whether it did."""
        if reply.tokens and self._replay:
            routes = self._replay.read(request, reply)
            if routes is None:  # as for a request that was aborted while it waited in the server's queue
                return False
            response.routes.append(routes)
        response.tokens.extend(reply.tokens)
        response.logprobs.extend(reply.logprobs)
        response.versions.extend([self._step_of_version[reply.version]] * len(reply.tokens))
        return bool(reply.tokens)

    async def _sync(self, writing: asyncio.Future[Manifest], version: int, started: float) -> None:
        """Waits for a version to be stored, has the servers load it, and removes older ones."""
        fleet = self._fleet
        try:
            manifest = await writing
            self._store_manager.add(manifest)
            self._stored = version
            fleet.set_desired(version=manifest.version, released=False)
            await fleet.until(lambda: fleet.settled or self._stored > version)
            self._times["time/sync"] = time.monotonic() - started
            await self._prune()
        except (ValueError, OSError, StoreError) as error:
            fleet.fail(Stopped(f"Error: cannot write to weights.store {self._store_manager.url}: {error_text(error)}"))
        except Exception as error:
            fleet.fail(error)

    async def _prune(self) -> None:
        async with self._pruning:
            needed = [self._fleet.desired.version, *(member.loading for member in self._fleet.members.values())]
            try:
                await asyncio.to_thread(self._store_manager.remove, self._store_manager.unneeded(needed))
            except (ValueError, OSError) as error:
                log.warning("Old weights stay in %s for now: %s", self._store_manager.url, error_text(error))


def _end_of_next_piece(sampled: int, sampling: Sampling) -> int:
    """The response's length when the next request ends, unless a stop token ends it first.

    The servers have no tokenizer, so a response with stop strings is sampled in pieces and searched here. Each piece
    continues from the server's prefix cache, and adds a quarter, which bounds both the requests and the waste.
    """
    if not sampling.stop:
        return sampling.max_new_tokens
    return min(sampling.max_new_tokens, sampled + max(_FEWEST_TOKENS_PER_PIECE, sampled // 4))
