"""Holds the sampler's weights and cache on the devices, and runs its programs there.

A host gives and gets the arrays of its own data shards only, so nothing here grows with the number of hosts.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Traced

from jaxrl.hosts.compiling import BackgroundCompiler
from jaxrl.kernels.paged.types import PagedBatch
from jaxrl.models.transformer import Params, Transformer, UnstackedParams
from jaxrl.samplers.embedded import inputs, programs
from jaxrl.samplers.embedded.programs import Burst, Cache, Copies, SlotSettings
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.embedded.weights import WeightCopier, describe_weights, sampling_model

Tree = TypeVar("Tree")


class Devices:
    """Inputs and results are dicts by data shard, with an entry for each of this host's `shards`."""

    def __init__(self, trainer: Transformer, spec: SamplerSpec) -> None:
        self.spec = spec
        self.model = sampling_model(trainer, spec.shard_weights)
        layout = self.model.layout
        self._shard_count = layout.shards("tokens")
        self._by_shard = layout.sharding("tokens")
        self._copier = WeightCopier(trainer, self.model)
        self._cache_shapes = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=layout.sharding(*array.axes)),
            programs.describe_cache(self.model, spec),
        )
        self._cache_shardings = jax.tree.map(lambda shape: shape.sharding, self._cache_shapes)
        self._empty_cache = jax.jit(self._zeros, out_shardings=self._cache_shardings)
        self._compiled: dict[str, Future[Compiled]] = {}
        self.weights: UnstackedParams | None = None
        self.cache: Cache | None = None

    @property
    def shards(self) -> list[int]:
        """The data shards that this host has a device of."""
        return self.model.layout.own_shards("tokens")

    def start_compiling(self, compiler: BackgroundCompiler) -> None:
        """After this, a pass waits only for its own program."""
        self._compiled = {name: compiler.compile(trace) for name, trace in self._tracers().items()}

    def load(self, read_weights: Callable[[], Params]) -> None:
        """Copies the trainer's weights and empties the cache. It compiles every program, unless that has begun.

        A server's `read_weights` makes new arrays, which are gone again before the cache takes their room.
        """
        self.release()
        if not self._compiled:
            with closing(BackgroundCompiler(self.model.layout.platform)) as compiler:
                self.start_compiling(compiler)
                compiler.wait()
        self.weights = jax.block_until_ready(self._copier.copy(read_weights()))
        self.cache = self._empty_cache()

    def release(self) -> None:
        self.weights = None
        self.cache = None

    def copy(self, copies: dict[int, dict[str, Copies]]) -> None:
        self.cache = self._compiled["copy"].result()(self.cache, self._put(copies))

    def prefill(self, batches: dict[int, PagedBatch]) -> dict[int, np.ndarray | None]:
        """Returns the tokens' routes, if they are recorded."""
        self.cache, routes = self._compiled["prefill"].result()(self.weights, self.cache, self._put(batches))
        return self._get(routes)

    def decode(self, width: int, batches: dict[int, tuple[PagedBatch, SlotSettings]]) -> dict[int, Burst[np.ndarray]]:
        program = self._compiled[f"decode_{width}"].result()
        self.cache, burst = program(self.weights, self.cache, *self._put(batches))
        return self._get(burst)

    def trace(self) -> dict[str, Traced]:
        """Every program, traced from shapes alone, so the devices need not be present."""
        return {name: trace() for name, trace in self._tracers().items()}

    def trace_copy(self) -> Traced:
        copy = jax.jit(
            partial(programs.copy, self.model, self.spec), donate_argnums=0, out_shardings=self._cache_shardings
        )
        nothing = inputs.copies([], self.spec)
        return copy.trace(self._cache_shapes, self._describe({"pages": nothing, "states": nothing}))

    def trace_prefill(self) -> Traced:
        return self._trace_pass(programs.prefill, inputs.prefill_batch([], self.spec))

    def trace_decode(self, width: int) -> Traced:
        idle = inputs.decode_batch([], width, self.spec)
        return self._trace_pass(programs.decode, idle, inputs.slot_settings([], width, pause_at=0))

    def _tracers(self) -> dict[str, Callable[[], Traced]]:
        """First the programs that a step starts with, and of those the slowest to compile."""
        widest, *narrower = (
            (f"decode_{width}", partial(self.trace_decode, width)) for width in reversed(self.spec.widths)
        )
        return dict([widest, ("prefill", self.trace_prefill), ("copy", self.trace_copy), *narrower])

    def _trace_pass(self, program: Callable[..., object], *one_shard: object) -> Traced:
        outputs = (self._cache_shardings, self._by_shard)
        jitted = jax.jit(partial(program, self.model, self.spec), donate_argnums=1, out_shardings=outputs)
        return jitted.trace(describe_weights(self.model), self._cache_shapes, *self._describe(one_shard))

    def _zeros(self) -> Cache:
        return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), self._cache_shapes)

    def _describe(self, one_shard: Tree) -> Tree:
        def whole(part: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(self._whole_shape(part), part.dtype, sharding=self._by_shard)

        return jax.tree.map(whole, one_shard)

    def _put(self, by_shard: dict[int, Tree]) -> Tree:
        def whole(*parts: np.ndarray) -> jax.Array:
            starting_at = {shard * len(part): part for shard, part in zip(by_shard, parts, strict=True)}
            return jax.make_array_from_callback(
                self._whole_shape(parts[0]), self._by_shard, lambda place: starting_at[_start(place)]
            )

        return jax.tree.map(whole, *by_shard.values())

    def _get(self, whole: Tree) -> dict[int, Tree]:
        def part(shard: int, array: jax.Array) -> jax.Array:
            start = shard * len(array) // self._shard_count
            return next(piece.data for piece in array.addressable_shards if _start(piece.index) == start)

        return jax.device_get({shard: jax.tree.map(partial(part, shard), whole) for shard in self.shards})

    def _whole_shape(self, part: np.ndarray) -> tuple[int, ...]:
        return (self._shard_count * len(part), *part.shape[1:])


def _start(place: tuple[slice, ...] | None) -> int:
    """Where a device's part of an array begins on the first axis."""
    return (place[0].start or 0) if place else 0
