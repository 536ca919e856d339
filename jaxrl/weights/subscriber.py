"""Brings a version from the weight store to the devices of `jaxrl serve`. Each host reads only its own part."""

from collections.abc import Mapping

import jax

from jaxrl.models.transformer import Params, Transformer
from jaxrl.weights.blocks import writing_sharding
from jaxrl_sglang.store import Array, Box, Reader, Store, StoreError


class Subscriber:
    """Keeps this host's part of the last version that it read, for the next delta to apply to.

    The hosts split each weight as a trainer's do to write it, so they read each byte once if they have no more devices
    than the trainer. With more, their parts are smaller than its chunks, and several hosts read each chunk.
    """

    def __init__(self, model: Transformer) -> None:
        self._model = model
        self._shardings = {name: writing_sharding(weight, model.layout.mesh) for name, weight in model.weights.items()}
        self._reader: Reader | None = None

    def read(self, url: str, version: str) -> None:
        """Reads a version into host memory, and touches no device. Raises unless it is whole and fits the model."""
        store = Store(url)
        arrays = store.manifest(version).arrays
        if self._reader is None or self._reader.arrays != arrays:
            self._check_fit(arrays)
            self._reader = None  # first, since two may not fit
            self._reader = Reader(arrays, {name: self._own_boxes(name) for name in arrays})
        self._reader.read(store, version)

    def on_devices(self) -> Params:
        """The version that was last read, sharded as a trainer's weights are. Every host calls this."""
        return {name: self._on_devices(name) for name in self._model.weights}

    def _on_devices(self, name: str) -> jax.Array:
        assert self._reader
        blocks = self._reader.blocks
        weight = self._model.weights[name]
        as_read = jax.make_array_from_callback(
            weight.shape, self._shardings[name], lambda part: blocks[name, _box(part, weight.shape)]
        )
        # Waiting keeps to one weight's exchange at a time.
        return jax.device_put(as_read, self._model.layout.sharding(*weight.axes)).block_until_ready()

    def _own_boxes(self, name: str) -> set[Box]:
        shape = self._model.weights[name].shape
        return {_box(part, shape) for part in self._shardings[name].addressable_devices_indices_map(shape).values()}

    def _check_fit(self, arrays: Mapping[str, Array]) -> None:
        weights = self._model.weights
        for name, array in arrays.items():
            if name not in weights:
                raise StoreError(f"This server's model has no place for the tensor {array.names[0]}.")
            if (shape := array.stack + array.shape) != weights[name].shape:
                raise StoreError(f"The weights do not fit: {name} is {shape}, and this server's {weights[name].shape}.")
        if missing := weights.keys() - arrays.keys():
            raise StoreError(f"The weights lack this server's {min(missing)}.")


def _box(part: tuple[slice, ...] | None, shape: tuple[int, ...]) -> Box:
    assert part is not None
    return tuple(side.indices(size)[:2] for side, size in zip(part, shape, strict=True))
