"""One host's part of the embedded sampler: a scheduler for each of its data shards, and the devices under them.

Host 0 calls the same method on every host's engine, because a program runs on all devices together. Where the tensor
axis spans hosts, each of them runs the same scheduler for their common shard.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxrl.models.transformer import Params, Transformer
from jaxrl.samplers.embedded import inputs
from jaxrl.samplers.embedded.devices import Devices
from jaxrl.samplers.embedded.request import Generation, Request
from jaxrl.samplers.embedded.scheduler import Scheduler, ShardStatus
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.types import Sequence


@dataclass
class Submission:
    """What is new for one shard."""

    requests: list[Request] = field(default_factory=list)
    moved: list[Generation] = field(default_factory=list)  # from shards that are short of pages
    cancelled: set[int] = field(default_factory=set)  # by number
    aborted: set[int] = field(default_factory=set)  # likewise; these finish with what they have


class Report(NamedTuple):
    """What has happened on one shard since its last report."""

    status: ShardStatus
    finished: dict[int, Sequence]  # by the request's number
    counts: Counter[str]
    streamed: dict[int, np.ndarray]  # the new tokens of each unfinished request that asks for them
    pages_in_use: int


class Engine:
    """`policy` returns the trainer's present weights, and `text_of` decodes tokens, for stop strings."""

    def __init__(
        self, model: Transformer, spec: SamplerSpec, policy: Callable[[], Params], text_of: Callable[[np.ndarray], str]
    ) -> None:
        self.spec = spec
        self.devices = Devices(model, spec)
        self._policy = policy
        self._text_of = text_of
        self._schedulers: dict[int, Scheduler] = {}
        self._generations: dict[int, Generation] = {}  # that the schedulers have, by number

    def restart(self, with_new_weights: bool) -> list[int]:
        """Forgets all requests and cached prefixes. Returns this host's shards."""
        if with_new_weights or self.devices.weights is None:
            self.devices.load(self._policy)
        self._schedulers = {shard: Scheduler(self.spec) for shard in self.devices.shards}
        self._generations = {}
        return self.devices.shards

    def release(self) -> None:
        """Frees the devices' memory for training, until the next `restart`."""
        self.devices.release()

    def submit(self, submissions: dict[int, Submission]) -> dict[int, Report]:
        finished = {}
        for shard, submission in submissions.items():
            added = [*submission.moved, *map(Generation, submission.requests)]
            self._generations |= {generation.request.number: generation for generation in added}
            self._schedulers[shard].add(added)
            self._schedulers[shard].cancel(submission.cancelled | submission.aborted)
            for number in submission.cancelled:
                del self._generations[number]
            finished[shard] = {number: self._generations.pop(number).result() for number in submission.aborted}
        return self._admit_and_report(finished, {})

    def give_up(self, numbers: dict[int, list[int]]) -> dict[int, Generation]:
        """Takes waiting requests, given by shard, out of their queues. Returns them by number."""
        given_up = (each for shard, own in numbers.items() for each in self._schedulers[shard].give_up(own))
        return {each.request.number: self._generations.pop(each.request.number) for each in given_up}

    def prefill(self) -> dict[int, Report]:
        """Prefills one chunk on every shard."""
        chunks = {shard: scheduler.next_chunk() for shard, scheduler in self._schedulers.items()}
        batches = {shard: inputs.prefill_batch(chunk, self.spec) for shard, chunk in chunks.items()}
        for shard, routes in self.devices.prefill(batches).items():
            start = 0
            for running, tokens in chunks[shard]:
                own_routes = None if routes is None else routes[start : start + tokens]
                self._schedulers[shard].prefilled(running, tokens, own_routes)
                start += tokens
        return self._admit_and_report({}, {})

    def decode(self, width: int) -> dict[int, Report]:
        """Decodes one burst on every shard, with the program of `width` slots."""
        chosen = {shard: scheduler.next_burst() for shard, scheduler in self._schedulers.items()}
        batches = {}
        for shard, sequences in chosen.items():
            pause_at = self._schedulers[shard].pause_at(len(sequences), width)
            batch = inputs.decode_batch(sequences, width, self.spec)
            batches[shard] = (batch, inputs.slot_settings(sequences, width, pause_at))

        finished: dict[int, dict[int, Sequence]] = {shard: {} for shard in chosen}
        streamed: dict[int, dict[int, np.ndarray]] = {shard: {} for shard in chosen}
        for shard, burst in self.devices.decode(width, batches).items():
            scheduler = self._schedulers[shard]
            for slot, running in enumerate(chosen[shard]):
                count = int(burst.counts[slot])
                new = (slot, slice(count))
                generation = running.generation
                generation.extend(burst.tokens[new], burst.logprobs[new], self.spec.stop_tokens, self._text_of)
                scheduler.advance(running, count, None if burst.routes is None else burst.routes[new])
                number = generation.request.number
                if generation.finish_reason:
                    scheduler.retire(running)
                    finished[shard][number] = self._generations.pop(number).result()
                elif generation.request.streamed:
                    streamed[shard][number] = burst.tokens[new]
        return self._admit_and_report(finished, streamed)

    def _admit_and_report(
        self, finished: dict[int, dict[int, Sequence]], streamed: dict[int, dict[int, np.ndarray]]
    ) -> dict[int, Report]:
        copies = {}
        reports = {}
        for shard, scheduler in self._schedulers.items():
            scheduler.admit()
            pages, states = scheduler.table.take_copies()
            copies[shard] = {"pages": inputs.copies(pages, self.spec), "states": inputs.copies(states, self.spec)}
            reports[shard] = Report(
                status=scheduler.status(),
                finished=finished.get(shard, {}),
                counts=scheduler.take_counts(),
                streamed=streamed.get(shard, {}),
                pages_in_use=self.spec.pages - scheduler.table.available,
            )
        self.devices.copy(copies)
        return reports
