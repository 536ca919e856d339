"""The loss on held-out demonstrations. It takes one forward pass, in the shapes that training has."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from jaxrl.data.supervised.types import Example
from jaxrl.hosts.remote import Remote
from jaxrl.learner.examples import pack_examples
from jaxrl.learner.host_rows import split_by_host
from jaxrl.learner.packing import PackingSpec
from jaxrl.parallel.sharding import Layout
from jaxrl.telemetry.example_records import example_record
from jaxrl.telemetry.metrics import Metrics, Response
from jaxrl.trainer.sources.lazy_examples import LazyExamples
from jaxrl.trainer.sources.types import Evaluated
from jaxrl.trainer.worker import Worker


@dataclass(frozen=True)
class HeldOutLoss:
    sets: Mapping[str, LazyExamples]  # that of `data.eval` has the empty name
    packing: PackingSpec
    layout: Layout

    async def run(self, worker: Remote[Worker], step: int) -> Evaluated:
        """Returns each set's mean loss over its trained tokens, and a record for each example."""
        metrics: Metrics = {}
        records: list[Response] = []
        for name, rows in self.sets.items():
            labels = {"step": step, "set": name} if name else {"step": step}
            total = 0.0
            tokens = 0
            examples = 0
            async for example, summed_loss in self._losses(worker, rows):
                total += summed_loss
                tokens += example.trained_tokens
                examples += 1
                loss = summed_loss / example.trained_tokens if math.isfinite(summed_loss) else None
                records.append({**labels, "loss": loss, **example_record(example, rows.maker.tokenizer)})
            prefix = f"eval/{name}/" if name else "eval/"
            metrics[f"{prefix}loss"] = total / tokens if tokens else None
            metrics[f"{prefix}examples"] = examples
            metrics[f"{prefix}tokens"] = tokens
        return metrics, records

    async def _losses(self, worker: Remote[Worker], rows: LazyExamples) -> AsyncIterator[tuple[Example, float]]:
        shards_of_hosts = await worker.gather(Worker.token_shards)
        size = self.packing.trajectories
        for start in range(0, len(rows), size):
            drawn = await asyncio.wrap_future(rows.start(range(start, min(start + size, len(rows)))))
            kept = [example for example in drawn if not example.dropped]
            parts = split_by_host(pack_examples(kept, self.packing), shards_of_hosts, self.layout)
            losses, *_ = await worker.scatter(Worker.summed_losses, parts)
            for example, loss in zip(kept, losses.tolist(), strict=False):
                yield example, loss
