"""Gets a step's mini-batches to the devices. Packing, sending and the forward-only passes overlap."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxrl.hosts.remote import Remote
from jaxrl.learner.batches import PackBatch
from jaxrl.learner.host_rows import split_by_host
from jaxrl.learner.packing import Batch
from jaxrl.parallel.sharding import Layout
from jaxrl.trainer.worker import Worker

_PACKED_AHEAD = 3  # mini-batches; with routes, each can be gigabytes


async def stage_batches(
    packers: Sequence[PackBatch], worker: Remote[Worker], shards_of_hosts: Sequence[Sequence[int]], layout: Layout
) -> list[Batch[np.ndarray]]:
    """Packs each mini-batch, and sends every host its rows. Returns them without routes, for the metrics.

    It blocks while it waits for the packing, so give it an event loop of its own.
    """

    def prepare(pack: PackBatch) -> tuple[Batch[np.ndarray], list[Batch[np.ndarray]]]:
        batch = pack()
        light = batch._replace(micro=batch.micro._replace(rows=batch.micro.rows._replace(routes=None)))
        return light, split_by_host(batch, shards_of_hosts, layout)

    batches = []
    with ThreadPoolExecutor(_PACKED_AHEAD, "jaxrl-packing") as threads:
        # The first alone, since the devices are waiting for it.
        prepared = deque([threads.submit(prepare, packers[0])])
        waiting = deque(packers[1:])
        while prepared:
            batch, parts = prepared.popleft().result()
            while waiting and len(prepared) < _PACKED_AHEAD:
                prepared.append(threads.submit(prepare, waiting.popleft()))
            await worker.scatter(Worker.stage, parts)
            batches.append(batch)
    await worker.call(Worker.finish_staging)
    return batches
