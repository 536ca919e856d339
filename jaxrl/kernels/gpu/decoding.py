"""Paged attention for one new token of each sequence, in Triton.

tokamax has no paged kernel for GPU. cuDNN's, as JAX calls it, needs a pool with a whole page table for every sequence.

A program takes a few query heads that share a key head, over one part of one sequence's keys. XLA joins the parts.
"""

import jax
import jax.numpy as jnp
import jax_triton
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from jaxrl.kernels.blockwise import MASKED, add_sinks
from jaxrl.kernels.paged.types import Scoring

_LEAST_TILE = 16  # Triton's products need this many rows and columns
_ENOUGH_PROGRAMS = 512  # to keep every multiprocessor busy
_MOST_PARTS = 16
_BYTES_PER_TURN = 2**14  # of keys; with as many values, in two stages, they fit in any GPU's shared memory


def decode(
    queries: Float[Array, "tokens heads dim"],
    keys: Float[Array, "kv_heads pages page_size dim"],
    values: Float[Array, "kv_heads pages page_size dim"] | None,
    scoring: Scoring,
    page_tables: Int[Array, "tokens columns"],
    lengths: Int[Array, " tokens"],
) -> Float[Array, "tokens heads value_dim"]:
    """Each sequence's last token attends to its `lengths` keys. Without `values`, the start of a key is its value."""
    tokens, heads, dim = queries.shape
    kv_heads, pages, page_size, _ = keys.shape
    programs_per_head = triton.cdiv(heads // kv_heads, _LEAST_TILE)
    parts = min(_MOST_PARTS, triton.cdiv(_ENOUGH_PROGRAMS, tokens * kv_heads * programs_per_head))
    # Triton's tiles are powers of two, so a key of 576 is read as 512 and 64.
    first_width = _tile_width(triton.next_power_of_2(dim + 1) // 2)
    outs, log_zs = jax_triton.triton_call(
        queries.astype(keys.dtype),
        keys,
        keys if values is None else values,
        page_tables,
        lengths,
        kernel=_attend_to_part,
        out_type=(
            jax.ShapeDtypeStruct((tokens, parts, heads, scoring.value_dim), jnp.float32),
            jax.ShapeDtypeStruct((tokens, parts, heads), jnp.float32),
        ),
        grid=(tokens, parts, kv_heads * programs_per_head),
        name="paged_decoding",
        num_stages=2,
        heads=heads,
        group=heads // kv_heads,
        dim=dim,
        value_dim=scoring.value_dim,
        pages=pages,
        page_size=page_size,
        columns=page_tables.shape[1],
        scale=float(scoring.scale),
        window=scoring.window or 0,
        masked=MASKED,
        rows=_LEAST_TILE,
        keys_per_turn=min(64, _tile_width(_BYTES_PER_TURN // (first_width * keys.dtype.itemsize))),
        first_width=first_width,
        second_width=_tile_width(dim - first_width) if dim > first_width else 0,
        value_width=_tile_width(scoring.value_dim),
        values_are_keys=values is None and scoring.value_dim == first_width,
    )
    out = (jax.nn.softmax(log_zs, axis=1)[..., None] * outs).sum(1)
    sinks = None if scoring.sinks is None else scoring.sinks[None]
    return add_sinks(out, jax.nn.logsumexp(log_zs, axis=1), sinks)[0]


def _tile_width(width: int) -> int:
    return max(_LEAST_TILE, triton.next_power_of_2(width))


@triton.jit
def _load(
    starts: tl.tensor, is_real: tl.tensor, first: tl.constexpr, width: tl.constexpr, end: tl.constexpr
) -> tl.tensor:
    """`width` columns from `first` on, of the rows that begin at `starts`. Those from `end` on are 0."""
    column = first + tl.arange(0, width)[None, :]
    return tl.load(starts[:, None] + column, is_real[:, None] & (column < end), 0.0)


@triton.jit
def _attend_to_part(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_tables: tl.tensor,
    lengths: tl.tensor,
    outs: tl.tensor,
    log_zs: tl.tensor,
    heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    value_dim: tl.constexpr,
    pages: tl.constexpr,
    page_size: tl.constexpr,
    columns: tl.constexpr,
    scale: tl.constexpr,
    window: tl.constexpr,
    masked: tl.constexpr,
    rows: tl.constexpr,
    keys_per_turn: tl.constexpr,
    first_width: tl.constexpr,
    second_width: tl.constexpr,
    value_width: tl.constexpr,
    values_are_keys: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    part = tl.program_id(1)
    parts = tl.num_programs(1)
    kv_head = tl.program_id(2) % (heads // group)
    in_group = tl.program_id(2) // (heads // group) * rows + tl.arange(0, rows)
    head = kv_head * group + in_group
    is_head = in_group < group
    own_queries = queries + (token * heads + head) * dim
    q = _load(own_queries, is_head, 0, first_width, dim)
    if second_width > 0:
        rest_of_q = _load(own_queries, is_head, first_width, second_width, dim)

    length = tl.load(lengths + token)
    oldest = tl.maximum(length - window, 0) if window > 0 else 0
    keys_per_part = tl.cdiv(length - oldest, parts * keys_per_turn) * keys_per_turn
    first = oldest + part * keys_per_part
    end = tl.minimum(first + keys_per_part, length)

    # The total starts at 1, which the first key scales to nothing, so that a part with no key gives no NaN.
    highest = tl.full((rows,), masked, tl.float32)
    total = tl.full((rows,), 1.0, tl.float32)
    out = tl.zeros((rows, value_width), tl.float32)
    for start in range(first, end, keys_per_turn):
        position = start + tl.arange(0, keys_per_turn)
        is_key = position < end
        page = tl.load(page_tables + token * columns + position // page_size, is_key, 0)
        offsets = ((kv_head * pages + page).to(tl.int64) * page_size + position % page_size) * dim
        k = _load(keys + offsets, is_key, 0, first_width, dim)
        products = tl.dot(q, tl.trans(k), input_precision="ieee")
        if second_width > 0:
            rest_of_k = _load(keys + offsets, is_key, first_width, second_width, dim)
            products = tl.dot(rest_of_q, tl.trans(rest_of_k), products, input_precision="ieee")
        v = k if values_are_keys else _load(values + offsets, is_key, 0, value_width, value_dim)
        scores = tl.where(is_key[None, :], products * scale, masked)
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp(scores - new_highest[:, None])
        rescale = tl.exp(highest - new_highest)
        highest = new_highest
        total = total * rescale + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None], input_precision="ieee")

    row = (token * parts + part) * heads + head
    column = tl.arange(0, value_width)[None, :]
    tl.store(outs + row[:, None] * value_dim + column, out / total[:, None], is_head[:, None] & (column < value_dim))
    tl.store(log_zs + row, highest + tl.log(total), is_head)
