"""Cuts a mini-batch by host, so that each is sent only the tokens that its own devices work on."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Shaped

from jaxrl.learner.packing import Batch
from jaxrl.parallel.sharding import Layout


class _OwnRows(list[np.ndarray]):
    """A host's tokens of each micro-batch. Stacking them would copy them. To JAX it is one leaf, as an array is."""


def split_by_host(
    batch: Batch[np.ndarray], shards_of_hosts: Sequence[Sequence[int]], layout: Layout
) -> list[Batch[np.ndarray]]:
    """Returns each host's part: the tokens of its shards, and all of the few numbers for each trajectory."""
    if len(shards_of_hosts) == 1:
        return [batch]
    count = layout.shards("tokens")
    return [
        batch._replace(micro=jax.tree.map(partial(_take_shards, shards=shards, count=count), batch.micro))
        for shards in shards_of_hosts
    ]


def to_devices(part: Batch[np.ndarray], capacity: int, layout: Layout) -> Batch[Array]:
    """Makes the whole mini-batch, padded to `capacity` micro-batches, from this host's part and the others'."""
    sharding = layout.sharding(None, "tokens")
    own_shards = len(layout.own_shards("tokens"))

    def put(own: np.ndarray | _OwnRows) -> Array:
        own_tokens, *rest = own[0].shape
        padded = np.zeros((capacity, own_tokens, *rest), own[0].dtype)
        for number, rows in enumerate(own):
            padded[number] = rows
        tokens = own_tokens // own_shards * layout.shards("tokens")
        return jax.make_array_from_process_local_data(sharding, padded, (capacity, tokens, *rest))

    micro, *replicated = part
    return Batch(jax.tree.map(put, micro), *jax.tree.map(layout.put, replicated))


def _take_shards(
    array: Shaped[np.ndarray, "micro_batches tokens *rest"], shards: Sequence[int], count: int
) -> _OwnRows:
    """Neighbouring shards, which a host usually has, are views and cost no copy."""
    are_neighbours = list(shards) == list(range(shards[0], shards[-1] + 1))
    by_shard = array.reshape(len(array), count, -1, *array.shape[2:])
    own = by_shard[:, shards[0] : shards[-1] + 1] if are_neighbours else by_shard.take(shards, axis=1)
    return _OwnRows(rows.reshape(-1, *array.shape[2:]) for rows in own)
