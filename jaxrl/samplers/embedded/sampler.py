"""Host 0's side of the embedded sampler: takes the episodes' requests, and tells all hosts which pass to run next.

It never waits for an episode that is busy elsewhere. Before each pass, episodes that can go on at once get to do so,
and their requests are taken in the order of their keys. So unless an episode waits on outside work, the passes do not
depend on timing, and a run repeats bit for bit.
"""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from jax.errors import JaxRuntimeError

from jaxrl.errors import UserError
from jaxrl.hosts.remote import Remote
from jaxrl.samplers.embedded.engine import Engine, Report, Submission
from jaxrl.samplers.embedded.request import Generation, Request
from jaxrl.samplers.embedded.router import Router
from jaxrl.samplers.embedded.scheduler import ShardStatus
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.types import EpisodeFailed, Sampler, SamplerFailed, Sampling, Sequence

Part = TypeVar("Part")

_TURNS_TO_SETTLE = 32  # of the event loop: each nested task or `gather` of an episode takes one or two
_DECODING_PER_HELD_UP = 8  # with more than this, a long prefill takes turns with decoding


@dataclass(frozen=True, eq=False)
class Pending:
    """A request that has been started. Cancelling its result withdraws it, and frees its pages."""

    request: Request
    result: asyncio.Future[Sequence]
    on_tokens: Callable[[np.ndarray], None] | None


class EmbeddedSampler(Sampler):
    def __init__(self, engines: Remote[Engine], spec: SamplerSpec) -> None:
        self._engines = engines
        self._spec = spec
        self._version: int | None = None
        self._numbers = itertools.count()
        self._pending: dict[int, Pending] = {}  # all unfinished requests, by number
        self._arrivals: list[Request] = []
        self._cancelled: set[int] = set()
        self._aborted: set[int] = set()
        self._serving: asyncio.Task[None] | None = None
        self._is_open = False  # from the end of `publish` to the next, or to `release`
        self._failure: Exception | None = None
        self._counts: Counter[str] = Counter()
        self._page_use = 0.0
        self._pages_in_use: dict[int, int] = {}  # by shard

    async def publish(self, version: int) -> None:
        """Empties the prefix cache even for the same weights, so that an evaluation cannot change the next step."""
        await self._stop_serving()
        self._shards_of_hosts = await self._engines.gather(Engine.restart, version != self._version)
        self._version = version
        self._statuses = {shard: ShardStatus() for shards in self._shards_of_hosts for shard in shards}
        self._router = Router(len(self._statuses), self._spec.most_running)
        self._counts.clear()
        self._page_use = 0.0
        self._pages_in_use = dict.fromkeys(self._statuses, 0)
        self._is_open = True

    async def release(self) -> None:
        await self._stop_serving()
        await self._engines.call(Engine.release)

    async def generate(self, prompt: np.ndarray, sampling: Sampling, key: tuple[int, ...]) -> Sequence:
        return await self.start(prompt, sampling, key, follows=key[:-1] if key[-1] else None).result

    def start(
        self,
        prompt: np.ndarray,
        sampling: Sampling,
        key: tuple[int, ...],
        *,
        follows: tuple[int, ...] | None,
        stop_tokens: tuple[int, ...] | None = None,
        on_tokens: Callable[[np.ndarray], None] | None = None,
    ) -> Pending:
        """Queues a request. `on_tokens` gets the tokens of each burst but the last."""
        if self._failure:
            raise self._failure
        if not self._is_open or self._version is None:
            raise EpisodeFailed("it asked for a sample between two steps")
        if len(prompt) + sampling.max_new_tokens > self._spec.longest_sequence:
            raise UserError(
                f"A request of {len(prompt)} + {sampling.max_new_tokens} tokens does not fit the sampler, which "
                f"takes sequences of {self._spec.longest_sequence}. Raise data.max_prompt_tokens."
            )
        if not 0 <= np.min(prompt) <= np.max(prompt) < self._spec.vocab:
            raise ValueError(f"a prompt has token ids outside the model's vocabulary of {self._spec.vocab}")
        number = next(self._numbers)
        tokens = np.asarray(prompt, np.int32)
        request = Request(number, tokens, sampling, key, self._version, follows, stop_tokens, bool(on_tokens))
        result = asyncio.get_running_loop().create_future()
        result.add_done_callback(lambda _: self._cancelled.add(number) if result.cancelled() else None)
        self._pending[number] = Pending(request, result, on_tokens)
        self._arrivals.append(request)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return self._pending[number]

    def abort(self, pending: Pending) -> None:
        """Has a request finish before the next pass, with what it has sampled so far."""
        if pending.request.number in self._pending:
            self._aborted.add(pending.request.number)

    async def abort_all(self) -> None:
        """Aborts every request, and waits until there is none."""
        self._aborted |= self._pending.keys()
        if self._serving:
            await self._serving

    @property
    def failure(self) -> Exception | None:
        """Why the sampler cannot go on, if it cannot."""
        return self._failure

    @property
    def pages_in_use(self) -> int:
        """Those that requests hold, over all shards. The others are free, or hold a prefix until they are needed."""
        return sum(self._pages_in_use.values())

    def take_metrics(self) -> dict[str, float | None]:
        """Since the last `publish`."""
        context = self._counts["context_tokens"]
        return {
            "sampler/prefix_hit_rate": self._counts["cached_tokens"] / context if context else None,
            "sampler/prefilled_tokens": self._counts["prefilled_tokens"],
            "sampler/page_use": self._page_use,
            "sampler/preemptions": self._counts["preemptions"],
        }

    async def _serve(self) -> None:
        """Runs passes until no request is left."""
        just_prefilled = False
        try:
            while self._pending:
                for _ in range(_TURNS_TO_SETTLE):
                    await asyncio.sleep(0)
                await self._submit()
                await self._rebalance()
                ready = [status.ready for status in self._statuses.values()]
                held_up = sum(status.held_up for status in self._statuses.values())
                just_prefilled = held_up > 0 and (not just_prefilled or held_up * _DECODING_PER_HELD_UP >= sum(ready))
                if just_prefilled:
                    self._take(await self._engines.gather(Engine.prefill))
                elif any(ready):
                    width = next(width for width in self._spec.widths if width >= max(ready))
                    self._take(await self._engines.gather(Engine.decode, width))
        except Exception as error:
            self._failure = _as_fatal(error)
            for pending in self._pending.values():
                if not pending.result.done():
                    pending.result.set_exception(self._failure)
            self._pending.clear()

    async def _submit(self) -> None:
        """Sends each host the new requests of its own shards, and the cancellations."""
        self._router.add(sorted(self._arrivals, key=lambda request: request.key))
        self._arrivals = []
        news: dict[int, Submission] = defaultdict(Submission)
        self._withdraw(news)
        short_of_pages = {shard for shard, status in self._statuses.items() if status.blocked}
        for shard, request in self._router.assign(short_of_pages):
            news[shard].requests.append(request)
        if news:
            self._take(await self._engines.scatter(Engine.submit, self._by_host(news)))

    def _withdraw(self, news: dict[int, Submission]) -> None:
        """Ends the cancelled and the aborted requests, or adds them to `news` for the shards that have them."""
        ended = {number for number in self._cancelled if number in self._pending}
        for number in self._aborted:
            pending = self._pending.get(number)
            if pending is None or pending.result.cancelled():
                continue
            if (shard := self._router.shard_of(number)) is not None:
                news[shard].aborted.add(number)
            else:
                pending.result.set_result(Generation(pending.request).result())
                ended.add(number)
        self._cancelled = set()
        self._aborted = set()
        if ended:
            for shard, number in self._router.cancel(ended):
                news[shard].cancelled.add(number)
            for number in ended:
                del self._pending[number]

    async def _rebalance(self) -> None:
        """Carries requests from the shards that are short of pages to those that have some to spare."""
        moves = self._router.rebalance(self._statuses)
        if not moves:
            return
        leaving: dict[int, list[int]] = defaultdict(list)
        for move in moves:
            leaving[move.source].append(move.number)
        of_hosts = await self._engines.scatter(Engine.give_up, self._by_host(leaving))
        generations = {number: generation for own in of_hosts for number, generation in own.items()}
        news: dict[int, Submission] = defaultdict(Submission)
        for move in moves:
            news[move.target].moved.append(generations[move.number])
        self._take(await self._engines.scatter(Engine.submit, self._by_host(news)))

    def _by_host(self, by_shard: Mapping[int, Part]) -> list[dict[int, Part]]:
        return [{shard: by_shard[shard] for shard in shards if shard in by_shard} for shards in self._shards_of_hosts]

    def _take(self, reports_of_hosts: Iterable[dict[int, Report]]) -> None:
        """Takes in the shards' reports. Hosts that share a shard give the same one."""
        reports = {shard: report for own in reports_of_hosts for shard, report in own.items()}
        for shard, report in reports.items():
            self._statuses[shard] = report.status
            self._counts += report.counts
            self._page_use = max(self._page_use, report.status.page_use)
            self._pages_in_use[shard] = report.pages_in_use
            for number, tokens in report.streamed.items():
                if on_tokens := self._pending[number].on_tokens:
                    on_tokens(tokens)
            for number, sequence in report.finished.items():
                self._router.finish(number)
                result = self._pending.pop(number).result
                if not result.cancelled():
                    result.set_result(sequence)

    async def _stop_serving(self) -> None:
        """Cancels the requests that abandoned episodes have left, and waits for the pass under way."""
        self._is_open = False
        for pending in self._pending.values():
            pending.result.cancel()
        if self._serving:
            await self._serving


def _as_fatal(error: Exception) -> Exception:
    """The error in a form that ends the run. Any other that passes through an episode only drops its group."""
    if isinstance(error, JaxRuntimeError):
        return error
    fatal = SamplerFailed(f"The embedded sampler failed: {error!r}")
    fatal.__cause__ = error
    return fatal
