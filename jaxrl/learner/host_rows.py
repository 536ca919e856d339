"""Cuts a mini-batch by host, so that each is sent only the tokens that its own devices work on."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Shaped

from jaxrl.learner.packing import Batch
from jaxrl.parallel.sharding import Layout


def split_by_host(
    batch: Batch[np.ndarray], shards_of_hosts: Sequence[Sequence[int]], layout: Layout
) -> list[Batch[np.ndarray]]:
    """Returns each host's part: the tokens of its shards, and all of the few numbers for each trajectory."""
    if len(shards_of_hosts) == 1:
        return [batch]

    def part(shards: Sequence[int]) -> Batch[np.ndarray]:
        take = partial(_take_shards, shards=shards, count=layout.shards("tokens"))
        return batch._replace(micro=jax.tree.map(take, batch.micro))

    with ThreadPoolExecutor() as threads:  # NumPy copies without the interpreter's lock
        return list(threads.map(part, shards_of_hosts))


def to_devices(part: Batch[np.ndarray], capacity: int, layout: Layout) -> Batch[Array]:
    """Makes the whole mini-batch, padded to `capacity` micro-batches, from this host's part and the others'."""
    sharding = layout.sharding(None, "tokens")
    own_shards = len(layout.own_shards("tokens"))

    def put(own: np.ndarray) -> Array:
        padded = np.zeros((capacity, *own.shape[1:]), own.dtype)
        padded[: len(own)] = own
        tokens = own.shape[1] // own_shards * layout.shards("tokens")
        return jax.make_array_from_process_local_data(sharding, padded, (capacity, tokens, *own.shape[2:]))

    micro, *replicated = part
    return Batch(jax.tree.map(put, micro), *jax.tree.map(layout.put, replicated))


def _take_shards(
    array: Shaped[np.ndarray, "micro_batches tokens *rest"], shards: Sequence[int], count: int
) -> Shaped[np.ndarray, "micro_batches own_tokens *rest"]:
    by_shard = array.reshape(len(array), count, -1)
    return by_shard.take(shards, axis=1).reshape(len(array), -1, *array.shape[2:])
