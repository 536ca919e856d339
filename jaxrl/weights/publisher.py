"""Copies a version's weights to each host, which then writes its own part while training goes on."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.distributed import global_state  # a TPU pod renumbers `jax.process_index()`; in this one, host 0 is 0

from jaxrl.models.checkpoints.names import adapter_names
from jaxrl.models.transformer import Params, Transformer
from jaxrl.weights.blocks import describe_array, writing_sharding
from jaxrl_sglang.store import Array, Manifest, Store, StoreError, as_bits

_Block = tuple[tuple[slice, ...], np.ndarray]  # its place in an array, and its values
_Blocks = dict[str, list[_Block]]  # this host's, of each array


class Publisher:
    """Writes this host's part of each version to the store at `url`.

    In bfloat16, every `full_every`-th version is full and the others are deltas. After its own write, host 0 waits up
    to `timeout` seconds for the other hosts', and then makes the version visible.
    """

    def __init__(self, model: Transformer, url: str, full_every: int, timeout: float) -> None:
        self._model = model
        self._store = Store(url)
        self._timeout = timeout
        # Nearly every float32 weight changes in every step, so a delta would save little.
        self._full_every = full_every if model.layout.dtype == jnp.bfloat16 else 1
        mesh = model.layout.mesh
        self._casts = {
            name: jax.jit(partial(served_weight, model, name), out_shardings=writing_sharding(weight, mesh))
            for name, weight in model.weights.items()
            if not weight.adapter
        }
        self._host = global_state.process_id
        self._arrays: dict[str, Array] = {}
        self._thread = ThreadPoolExecutor(1, "weights")
        self._writing: Future[Manifest] | None = None
        self._versions_written = 0
        self._last_version = ""
        self._last_blocks: _Blocks = {}  # kept only if the next version is a delta

    def publish(self, params: Params, version: str) -> Future[Manifest]:
        """`copy`, then `write`."""
        return self.write(self.copy(params), version)

    def copy(self, params: Params) -> _Blocks:
        """Brings this host's part of the weights to its memory, once the last version has been written."""
        if self._writing:
            self._writing.result()
        blocks: _Blocks = {}
        for name, cast in self._casts.items():  # one at a time, so that the devices hold no second model
            value = cast({key: params[key] for key in (name, *adapter_names(name)) if key in params})
            own = [shard for shard in value.addressable_shards if shard.replica_id == 0]
            blocks[name] = list(zip((s.index for s in own), jax.device_get([s.data for s in own]), strict=True))
            if name not in self._arrays:
                self._arrays[name] = describe_array(name, self._model.weights[name], value.dtype, value.sharding)
            del value, own
        return blocks

    def write(self, blocks: _Blocks, version: str) -> Future[Manifest]:
        """Starts to write `blocks` in the background. On host 0, the result is set when the version is visible."""
        self._writing = self._thread.submit(self._write, version, blocks)
        if self._host != 0:
            self._writing.add_done_callback(_log_failure)
        return self._writing

    def _write(self, version: str, blocks: _Blocks) -> Manifest:
        is_delta = self._next_is_delta()
        manifest = Manifest(version, self._last_version if is_delta else None, self._arrays)
        for name, own in blocks.items():
            to_write = self._differences(name, own) if is_delta else own
            for write in self._store.write_blocks(manifest, name, to_write, create=self._host == 0):
                write.result()
        self._versions_written += 1
        self._last_version = version
        self._last_blocks = blocks if self._next_is_delta() else {}
        if self._host == 0:
            self._wait_for_other_hosts(version)
            self._store.commit(manifest)
        else:
            self._store.files.write(f"{version}/hosts/{self._host}", b"").result()
        return manifest

    def _differences(self, name: str, own: list[_Block]) -> Iterator[_Block]:
        """Of the bit patterns from the last version's, modulo their size: exact, and nearly all 0 or ±1."""
        for (index, values), (_, before) in zip(own, self._last_blocks[name], strict=True):
            yield index, as_bits(values) - as_bits(before)

    def _next_is_delta(self) -> bool:
        return self._versions_written % self._full_every != 0

    def _wait_for_other_hosts(self, version: str) -> None:
        deadline = time.monotonic() + self._timeout
        late = set(range(1, jax.process_count()))
        while late:
            late -= {int(host) for host in self._store.keys(f"{version}/hosts/")}
            if not late:
                return
            if time.monotonic() > deadline:
                raise StoreError(f"host {min(late)} did not write its part within {self._timeout:g} s (hosts.timeout)")
            time.sleep(0.05)


def _log_failure(writing: Future[Manifest]) -> None:
    """Logs a failed write where it happened. Host 0 will know only that this part is missing."""
    if error := writing.exception():
        logging.getLogger("jaxrl").error("Error: this host cannot write to weights.store: %s", error)


def served_weight(model: Transformer, name: str, params: Params) -> jax.Array:
    """A weight as servers hold it: in the compute type, with its LoRA adapter merged in. Call it under `jit`.

    It is always a new array, because training donates its own while this one is being written.
    """
    value = jax.device_put(params[name], jax.memory.Space.Device)
    lora_a, lora_b = adapter_names(name)
    if lora_a in params:
        value = value + model.lora.scale * jnp.matmul(params[lora_b], params[lora_a], precision="highest")
    keeps_type = model.weights[name].precise or not jnp.issubdtype(value.dtype, jnp.floating)
    return jnp.array(value, value.dtype if keeps_type else model.layout.dtype, copy=True)
