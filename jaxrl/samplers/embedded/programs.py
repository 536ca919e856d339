"""The sampler's device programs, as pure functions: prefill a chunk, decode a burst, and copy pages."""

from functools import partial
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Integer, UInt32

from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch
from jaxrl.models.parts.moe import route_type
from jaxrl.models.transformer import Transformer, UnstackedParams
from jaxrl.parallel.sharding import ArrayT, Layout
from jaxrl.parallel.sharding import spec as partition
from jaxrl.samplers.embedded.choice import choose_tokens
from jaxrl.samplers.embedded.spec import BURST, SamplerSpec

Cache = list[LayerCache]


class SlotSettings(NamedTuple, Generic[ArrayT]):
    """How each slot samples during a burst."""

    remaining: Int[ArrayT, " slots"]  # tokens that it may still sample; 0 for an idle slot
    seed: UInt32[ArrayT, "slots 2"]
    temperature: Float[ArrayT, " slots"]
    top_k: Int[ArrayT, " slots"]
    top_p: Float[ArrayT, " slots"]
    pause_at: Int[ArrayT, " shards"]  # the burst ends once no shard has more live slots than its number here


class Burst(NamedTuple, Generic[ArrayT]):
    """What a burst sampled. Each slot's first `counts` entries are real."""

    tokens: Int[ArrayT, "slots burst"]
    logprobs: Float[ArrayT, "slots burst"]
    routes: Integer[ArrayT, "slots burst layers top_k"] | None
    counts: Int[ArrayT, " slots"]


class Copies(NamedTuple, Generic[ArrayT]):
    """Each shard's first `used` pairs of source and target: in the first pool, and in the window pool."""

    pairs: Int[ArrayT, "copies 2 2"]
    used: Int[ArrayT, " shards"]


def describe_cache(model: Transformer, spec: SamplerSpec) -> list[dict[str, CacheArray]]:
    shards = model.layout.shards("tokens")
    window_pages = shards * spec.window_pages if spec.window else None
    size = CacheSize(shards * spec.pages, spec.page_size, shards * spec.states, window_pages)
    return model.family.describe_cache(size)


def prefill(
    model: Transformer, spec: SamplerSpec, weights: UnstackedParams, cache: Cache, batch: PagedBatch
) -> tuple[Cache, Integer[Array, "tokens layers top_k"] | None]:
    """Adds the batch's tokens to the cache. Returns their routes too, if those are recorded."""
    _, cache, routes = model.extend(weights, cache, batch)
    return cache, _recorded(model, spec, routes)


def decode(
    model: Transformer,
    spec: SamplerSpec,
    weights: UnstackedParams,
    cache: Cache,
    batch: PagedBatch,
    settings: SlotSettings,
) -> tuple[Cache, Burst]:
    """Samples up to `BURST` tokens for each slot, starting from the batch's."""
    layout = model.layout
    State = tuple[Array, PagedBatch, Cache, Burst]
    by_slot = partition("tokens")
    choose = layout.per_device(
        partial(_choose, layout, spec.largest_top_k), (partition("tokens", "vocab"), by_slot, by_slot), by_slot
    )

    def goes_on(state: State) -> Array:
        turn, batch, _, _ = state
        live_by_shard = batch.live.reshape(len(settings.pause_at), -1).sum(1)
        return (turn < BURST) & (live_by_shard > settings.pause_at).any()

    def sample_one(state: State) -> State:
        turn, batch, cache, burst = state
        logits, cache, routes = model.extend(weights, cache, batch)
        tokens, logprobs = choose(logits, batch.positions, settings)
        burst = Burst(
            burst.tokens.at[:, turn].set(tokens),
            burst.logprobs.at[:, turn].set(logprobs),
            None if burst.routes is None else burst.routes.at[:, turn].set(_recorded(model, spec, routes)),
            burst.counts + batch.live,
        )
        stopped = jnp.isin(tokens, jnp.asarray(spec.stop_tokens, jnp.int32))
        live = batch.live & ~stopped & (burst.counts < settings.remaining)
        batch = batch._replace(tokens=tokens, positions=batch.positions + live, live=live)
        return turn + 1, batch, cache, burst

    slots = len(batch.tokens)
    arch = model.arch
    empty = Burst(
        jnp.zeros((slots, BURST), jnp.int32),
        jnp.zeros((slots, BURST), jnp.float32),
        jnp.zeros((slots, BURST, arch.layers, arch.top_k), route_type(arch.experts)) if spec.record_routes else None,
        jnp.zeros(slots, jnp.int32),
    )
    empty = jax.tree.map(lambda x: layout.constrain(x, "tokens"), empty)
    _, _, cache, burst = lax.while_loop(goes_on, sample_one, (jnp.int32(0), batch, cache, empty))
    return cache, burst


def copy(model: Transformer, spec: SamplerSpec, cache: Cache, copies: dict[str, Copies]) -> Cache:
    """Makes each shard's copies of `pages` and of `states`, one after another."""
    described = describe_cache(model, spec)

    def on_device(cache: Cache, copies: dict[str, Copies]) -> Cache:
        for kind, (pairs, used) in copies.items():

            def copy_one(number: Array, cache: Cache, kind: str = kind, pairs: Array = pairs) -> Cache:
                def copy_in(stored: Array, array: CacheArray) -> Array:
                    pool = 1 if spec.window and array.window else 0
                    return _copy_along(stored, array, kind, pairs[number, pool])

                return jax.tree.map(copy_in, cache, described)

            cache = lax.fori_loop(0, used[0], copy_one, cache)
        return cache

    stored = jax.tree.map(lambda array: partition(*array.axes), described)
    return model.layout.per_device(on_device, (stored, partition("tokens")), stored)(cache, copies)


def _choose(
    layout: Layout,
    largest_top_k: int,
    logits: Float[Array, "slots own_vocab"],
    positions: Int[Array, " slots"],
    settings: SlotSettings,
) -> tuple[Int[Array, " slots"], Float[Array, " slots"]]:
    """Draws a shard's tokens. Its devices each hold a part of the vocabulary, and trade that for a part of the slots.

    So neither the traffic nor the work of drawing grows with the tensor axis, as it would if each gathered all logits.
    """
    axes = layout.mesh_axes("vocab")
    devices = layout.shards("vocab")
    slots = len(logits)
    share = -(-slots // devices)
    own = jnp.arange(share)
    if axes:
        padded = jnp.pad(logits, ((0, share * devices - slots), (0, 0)))
        logits = lax.all_to_all(padded, axes, split_axis=0, concat_axis=1, tiled=True)
        own = jnp.minimum(own + share * lax.axis_index(axes), slots - 1)
    seeds = jax.random.wrap_key_data(settings.seed[own], impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(seeds, positions[own])
    temperature = settings.temperature[own]
    chosen = choose_tokens(logits, keys, temperature, settings.top_k[own], settings.top_p[own], largest_top_k)
    tokens, logprobs = lax.all_gather(chosen, axes, tiled=True) if axes else chosen
    return tokens[:slots], logprobs[:slots]


def _copy_along(stored: Array, described: CacheArray, kind: str, pair: Int[Array, "2"]) -> Array:
    if kind not in described.axes:
        return stored
    axis = described.axes.index(kind)
    # Without the barrier, XLA may fuse the read into the write, and then copy the whole array to keep them apart.
    source = lax.optimization_barrier(lax.dynamic_slice_in_dim(stored, pair[0], 1, axis))
    return lax.dynamic_update_slice_in_dim(stored, source, pair[1], axis)


def _recorded(model: Transformer, spec: SamplerSpec, routes: Array | None) -> Array | None:
    if routes is None or not spec.record_routes:
        return None
    return routes.swapaxes(0, 1).astype(route_type(model.arch.experts))
