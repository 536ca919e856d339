"""The sampler whose tokens come from the fleet, and whose weights go to it through the store."""

import asyncio
import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from jaxrl.config import SGLangConfig
from jaxrl.errors import Stopped
from jaxrl.models.moe import route_type
from jaxrl.samplers.fleet.client import Fleet
from jaxrl.samplers.fleet.member import Member
from jaxrl.samplers.fleet.server import Reply, Request, ServerFault
from jaxrl.samplers.stop_strings import find_stop_string
from jaxrl.samplers.types import EpisodeFailed, Sampler, Sampling, Sequence
from jaxrl.weights.manager import StoreManager, error_text
from jaxrl_sglang.store import StoreError, new_version

log = logging.getLogger("jaxrl")

_FEWEST_TOKENS_PER_LOOK = 32

# Starts every host writing the policy's weights, given the store's URL and the version's name.
WriteWeights = Callable[[str, str], Awaitable[Future[Any]]]


class FleetSampler(Sampler):
    """`replay` is the model's layers, top_k and experts, if routes are to be recorded."""

    def __init__(
        self,
        write_weights: WriteWeights,
        fleet: Fleet,
        store_manager: StoreManager,
        config: SGLangConfig,
        stop_tokens: tuple[int, ...],
        text_of: Callable[[np.ndarray], str],
        replay: tuple[int, int, int] | None = None,
    ) -> None:
        self._write_weights, self._fleet, self._store_manager, self._config = (
            write_weights,
            fleet,
            store_manager,
            config,
        )
        self._stop_tokens, self._replay = stop_tokens, replay
        self._text_of = text_of
        self._announced = self._visible = -1
        self._steps: dict[str, int] = {}
        self._syncs: set[asyncio.Task[None]] = set()
        self._pruning = asyncio.Lock()
        self._times: dict[str, float] = {}
        self._counts: Counter[str] = Counter()

    async def publish(self, version: int) -> None:
        """Returns once the weights have left the devices. The rest happens in the background."""
        if version == self._announced:
            return
        started, name = time.monotonic(), new_version(version)
        await self.ready(self._announced)
        writing = await self._write_weights(self._store_manager.url, name)
        self._announced, self._steps[name] = version, version
        self._times["time/publish"] = time.monotonic() - started
        task = asyncio.create_task(self._sync(asyncio.wrap_future(writing), version, started))
        self._syncs.add(task)
        task.add_done_callback(self._syncs.discard)

    async def ready(self, version: int) -> None:
        await self._fleet.until(lambda: self._visible >= version)

    async def release(self) -> None:
        if self._config.colocate:
            await self._fleet.release_all()

    async def close(self) -> None:
        for task in self._syncs:
            task.cancel()
        await asyncio.gather(*self._syncs, return_exceptions=True)

    def take_metrics(self) -> dict[str, float | None]:
        counts, times, self._counts, self._times = self._counts, self._times, Counter(), {}
        return {
            "time/publish": times.get("time/publish"),
            "time/sync": times.get("time/sync"),
            "time/sampler_idle": self._fleet.take_idle_time(),
            "fleet/servers": sum(member.joined for member in self._fleet.members.values()),
            "fleet/retries": counts["retries"],
            "fleet/interrupted": counts["interrupted"],
        }

    async def generate(self, prompt: np.ndarray, sampling: Sampling, key: tuple[int, ...]) -> Sequence:
        """New weights or a dead server end a request early. Another then carries on from the tokens so far."""
        tokens, logprobs, versions = list[int](), list[float](), list[int]()
        routes: list[np.ndarray] = []
        ticket, failed_on = next(self._fleet.tickets), list[Member]()

        def keep(request: Request, reply: Reply) -> bool:
            """A request that is aborted while it waits in the server's queue comes back without routes."""
            if reply.tokens and self._replay:
                places = len(request.tokens) + len(reply.tokens) - 1 - (request.routes_from or 0)
                if (new := reply.read_routes((places, *self._replay[:2]))) is None:
                    return False
                routes.append(new.astype(route_type(self._replay[2])))
            tokens.extend(reply.tokens)
            logprobs.extend(reply.logprobs)
            versions.extend([self._steps[reply.version]] * len(reply.tokens))
            return bool(reply.tokens)

        found = None
        asked_for = 0
        while not found and not (
            tokens and (tokens[-1] in self._stop_tokens or len(tokens) == sampling.max_new_tokens)
        ):
            self._counts["interrupted"] += 0 < len(tokens) < asked_for
            checked = len(tokens)
            asked_for = _next_look(checked, sampling)
            rest = dataclasses.replace(sampling, max_new_tokens=asked_for - checked)
            known = sum(map(len, routes)) if self._replay else None
            request = Request([*prompt.tolist(), *tokens], rest, self._stop_tokens, known)
            async with self._fleet.dispatcher.place(key[:3], ticket, failed_on) as member:
                try:
                    # A server that is not current has been told to abort.
                    if not keep(request, await member.generate(request)) and member.current:
                        raise ServerFault("it returned no tokens, or not all their routes")
                except ServerFault as fault:
                    failed_on.append(member)
                    if len(failed_on) > self._config.retries:
                        raise EpisodeFailed(
                            f"a request failed {len(failed_on)} times (sglang.retries), "
                            f"last on {member.server.url}: {fault}"
                        ) from None
                    self._counts["retries"] += 1
            found = find_stop_string(np.array(tokens, np.int32), sampling.stop, self._text_of, checked)
        count = found.tokens if found else len(tokens)
        return Sequence(
            prompt=np.asarray(prompt, np.int32),
            response=np.array(tokens[:count], np.int32),
            logprobs=np.array(logprobs[:count], np.float32),
            loss_mask=np.ones(count, bool),
            versions=np.array(versions[:count], np.int32),
            finish_reason="stop" if found or tokens[-1] in self._stop_tokens else "length",
            routes=np.concatenate(routes)[: len(prompt) + count - 1] if routes else None,
            stop_string=found.string if found else None,
        )

    async def _sync(self, writing: asyncio.Future[Any], version: int, started: float) -> None:
        fleet = self._fleet
        try:
            manifest = await writing
            self._store_manager.add(manifest)
            self._visible = version
            fleet.set_desired(version=manifest.version, released=False)
            await fleet.until(lambda: fleet.settled or self._visible > version)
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


def _next_look(sampled: int, sampling: Sampling) -> int:
    """The response's length when the next request ends, unless a stop token ends it first.

    The servers have no tokenizer, so a response with stop strings is sampled in pieces and searched here. Each piece
    continues from the server's prefix cache, and adds a quarter, which bounds both the requests and the waste.
    """
    if not sampling.stop:
        return sampling.max_new_tokens
    return min(sampling.max_new_tokens, sampled + max(_FEWEST_TOKENS_PER_LOOK, sampled // 4))
