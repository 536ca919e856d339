"""Paged attention on TPU for what JAX's kernel lacks: sinks, and a latent cache. It prefills and decodes.

Each head stores one row for a token, which serves as both key and value: a latent, or a key with its value after it.
A query is 0 outside the key, and the value is cut out of the result. So gpt-oss's two 64s fill the 128 lanes.

The grid is a list of steps, made on the device. In each, the queries that one sequence has in a tile take a block of
its pages, which Pallas fetches a step ahead.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from jaxrl.kernels.blockwise import MASKED
from jaxrl.kernels.paged.tiled import write_rows
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch, Scoring, pages_touched
from jaxrl.kernels.splash_mask import LANES
from jaxrl.parallel.sharding import Layout, round_up

_PREFILL_TILE = 16  # tokens
_KEYS_PER_STEP = 512
_MOST_PAGES_PER_STEP = 8
_SUBLANES = 16  # of bfloat16
_VMEM_BYTES = 48 * 2**20


def describe(size: CacheSize, kv_heads: int, head_dim: int, layout: Layout) -> dict[str, CacheArray]:
    shape = (kv_heads, size.pages, size.page_size, round_up(2 * head_dim, LANES))
    return {"rows": CacheArray(shape, ("heads", "pages", None, None), layout.dtype)}


def write(
    cache: LayerCache,
    keys: Float[Array, "tokens kv_heads dim"],
    values: Float[Array, "tokens kv_heads dim"] | None,
    batch: PagedBatch,
) -> LayerCache:
    ((name, stored),) = cache.items()
    rows = keys if values is None else jnp.concatenate([keys, values], axis=2)
    return {name: write_rows(stored, _widened(rows, stored.shape[3]), batch)}


class Steps(NamedTuple):
    """The kernel keeps these in scalar memory, with the page tables."""

    tiles: Int[Array, " steps"]  # in rising order, and -1 after the last in use
    slots: Int[Array, " steps"]
    first_columns: Int[Array, " steps"]


class Plan(NamedTuple):
    steps: Steps
    steps_in_use: Int[Array, "1"]
    page_tables: Int[Array, "slots columns"]
    slots: Int[Array, "tiles tile"]  # -1 for padding
    positions: Int[Array, "tiles tile"]


def plan(batch: PagedBatch[Array], cache: LayerCache, window: int | None, layout: Layout) -> Plan:
    (stored,) = cache.values()
    page_size = stored.shape[2]
    tokens = len(batch.live)
    slots, columns = batch.page_tables.shape
    tile = 1 if batch.is_decoding else math.gcd(tokens, _PREFILL_TILE)
    per_step, most_steps = _size_steps(columns, page_size, tile, window)

    # A sequence's first query in a tile stands for all that it has there, and owns their steps.
    own_slots = jnp.where(batch.live, batch.slots, -1).reshape(-1, tile)
    peers = (own_slots[:, :, None] == own_slots[:, None]).sum(2).reshape(-1)
    leads = batch.live & ((jnp.arange(tokens) % tile == 0) | (batch.slots != jnp.roll(batch.slots, 1)))
    first_column = jnp.maximum(batch.positions - window + 1, 0) // page_size if window else jnp.zeros(tokens, jnp.int32)
    last_column = (batch.positions + peers - 1) // page_size
    counts = jnp.where(leads, (last_column - first_column) // per_step + 1, 0)
    ends = jnp.cumsum(counts)
    step = jnp.arange(min(tokens, tokens // tile + slots) * most_steps + 1)
    owner = jnp.minimum((step[:, None] >= ends).sum(1), tokens - 1)
    in_use = step < jnp.maximum(ends[-1], 1)  # A grid has at least one step.
    steps = Steps(
        tiles=jnp.where(in_use, owner // tile, -1),
        slots=batch.slots[owner],
        first_columns=jnp.where(step < ends[-1], first_column[owner] + (step - (ends - counts)[owner]) * per_step, 0),
    )
    return Plan(steps, in_use.sum(keepdims=True), batch.page_tables, own_slots, batch.positions.reshape(-1, tile))


def _size_steps(columns: int, page_size: int, tile: int, window: int | None) -> tuple[int, int]:
    """The pages of a step, and the most steps that one sequence takes for one tile."""
    pages = min(columns, pages_touched(window - 1 + tile, page_size)) if window else columns
    per_step = max(1, min(_MOST_PAGES_PER_STEP, _KEYS_PER_STEP // page_size, pl.next_power_of_2(pages)))
    return per_step, -(-pages // per_step)


def attend(
    queries: Float[Array, "tokens heads dim"], cache: LayerCache, scoring: Scoring, plan: Plan, layout: Layout
) -> Float[Array, "tokens heads value_dim"]:
    (stored,) = cache.values()
    kv_heads, _, page_size, width = stored.shape
    tokens, heads, dim = queries.shape
    tiles, tile = plan.slots.shape
    columns = plan.page_tables.shape[1]
    per_step, _ = _size_steps(columns, page_size, tile, scoring.window)
    group = heads // kv_heads
    rows = round_up(tile * group, _SUBLANES)
    value_start = 0 if "latents" in cache else dim
    out_width = round_up(value_start + scoring.value_dim, LANES)

    def into_rows(x: Array, padding: float = 0) -> Array:
        """[tiles, tile, kv_heads, group, width] as [tiles, kv_heads, rows, width]."""
        x = jnp.broadcast_to(x, (len(x), tile, x.shape[2], group, x.shape[4])).swapaxes(1, 2)
        x = x.reshape(*x.shape[:2], tile * group, -1)
        return jnp.pad(x, ((0, 0), (0, 0), (0, rows - tile * group), (0, 0)), constant_values=padding)

    def by_tile(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda step, tiles, *_: (jnp.maximum(tiles[step], 0), 0, 0, 0))

    def page_of_step(number: int) -> pl.BlockSpec:
        def index(step: Array, _: Ref, slots: Ref, first_columns: Ref, tables: Ref) -> tuple[Array | int, ...]:
            return 0, tables[slots[step] * columns + jnp.minimum(first_columns[step] + number, columns - 1)], 0, 0

        return pl.BlockSpec((kv_heads, None, page_size, width), index)

    sinks = jnp.full(heads, MASKED, jnp.float32) if scoring.sinks is None else scoring.sinks.astype(jnp.float32)
    out = pl.pallas_call(
        partial(_kernel, scale=scoring.scale, window=scoring.window),
        out_shape=jax.ShapeDtypeStruct((tiles, kv_heads, rows, out_width), queries.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(plan.steps) + 1,
            grid=(plan.steps_in_use[0],),
            in_specs=[
                by_tile(kv_heads, rows, width),
                by_tile(1, rows, 1),
                by_tile(1, rows, 1),
                pl.BlockSpec((None, kv_heads, rows, 1), lambda *_: (0, 0, 0, 0)),
                [page_of_step(number) for number in range(per_step)],
            ],
            out_specs=by_tile(kv_heads, rows, out_width),
            scratch_shapes=[pltpu.VMEM((kv_heads, rows, size), jnp.float32) for size in (1, 1, out_width)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",), vmem_limit_bytes=_VMEM_BYTES),
        interpret=layout.interpret,
        name="paged_rows",
    )(
        *plan.steps,
        plan.page_tables.reshape(-1),
        into_rows(_widened(queries, width).astype(stored.dtype).reshape(tiles, tile, kv_heads, group, width)),
        into_rows(plan.slots[..., None, None, None], -1),
        into_rows(plan.positions[..., None, None, None]),
        into_rows(sinks.reshape(1, 1, kv_heads, group, 1)),
        [stored] * per_step,
    )
    out = out[:, :, : tile * group, value_start : value_start + scoring.value_dim]
    return out.reshape(tiles, kv_heads, tile, group, -1).swapaxes(1, 2).reshape(tokens, heads, -1)


def _widened(x: Float[Array, "tokens heads dim"], width: int) -> Float[Array, "tokens heads {width}"]:
    return jnp.pad(x, ((0, 0), (0, 0), (0, width - x.shape[2])))


def _kernel(*refs: Any, scale: float, window: int | None) -> None:
    tiles_ref, step_slots_ref, first_columns_ref, _tables_ref, *blocks = refs
    queries_ref, slots_ref, positions_ref, sinks_ref, page_refs, out_ref, max_ref, total_ref, weighted_ref = blocks
    kv_heads, rows, out_width = out_ref.shape
    page_size = page_refs[0].shape[1]
    step = pl.program_id(0)

    @pl.when((step == 0) | (tiles_ref[step] != tiles_ref[jnp.maximum(step - 1, 0)]))
    def _() -> None:
        # The softmax starts from its sink. A masked one is scaled to nothing by the first key.
        max_ref[...] = sinks_ref[...]
        total_ref[...] = jnp.ones(total_ref.shape, jnp.float32)
        weighted_ref[...] = jnp.zeros(weighted_ref.shape, jnp.float32)

    offsets = lax.broadcasted_iota(jnp.int32, (rows, len(page_refs) * page_size), 1)
    # The queries of other sequences count as lying before every key.
    positions = jnp.where(slots_ref[0] == step_slots_ref[step], positions_ref[0], -1)
    behind = positions - (first_columns_ref[step] * page_size + offsets)
    visible = (behind >= 0) & (behind < window) if window else behind >= 0
    for head in range(kv_heads):
        stored = jnp.concatenate([page_ref[head] for page_ref in page_refs])
        scores = jnp.where(visible, _dot(queries_ref[head], stored, (1, 1)) * scale, MASKED)
        old_max = max_ref[head]
        new_max = jnp.maximum(old_max, scores.max(1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(old_max - new_max)
        max_ref[head] = new_max
        total_ref[head] = total_ref[head] * rescale + weights.sum(1, keepdims=True)
        weighted_ref[head] = weighted_ref[head] * rescale + _dot(weights, stored[:, :out_width])

    @pl.when(tiles_ref[step] != tiles_ref[step + 1])
    def _() -> None:
        out_ref[...] = (weighted_ref[...] / total_ref[...]).astype(out_ref.dtype)


def _dot(a: Float[Array, "_ _"], b: Float[Array, "_ _"], contract: tuple[int, int] = (1, 0)) -> Float[Array, "_ _"]:
    """A product of two tiles, in `b`'s type, summed in float32. `contract` names an axis of each."""
    dimensions = (((contract[0],), (contract[1],)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, dimensions, preferred_element_type=jnp.float32)
