"""Log-probabilities of target tokens, without ever holding tokens x vocabulary.

The outer loop gathers one chunk of the vocabulary at a time. The inner loop visits only the tiles of tokens that are
needed; it has no collective in it, so each device runs its own number of iterations. The backward pass recomputes
each tile of logits. Products are taken in the type of the hidden states, and summed in float32.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl.kernels.matmul import transposed
from jaxrl.parallel.sharding import Layout, round_up, spec

_TOKENS_PER_TILE = {"cpu": 256, "gpu": 2048, "tpu": 1024}
_VOCAB_CHUNKS = 16

LogprobsAndEntropy = tuple[Float[Array, " tokens"], Float[Array, " tokens"]]


class _Inputs(NamedTuple):
    hidden: Float[Array, "tokens width"]
    table: Float[Array, "vocab table_width"]  # on one device, only a part of the width
    targets: Int[Array, " tokens"]
    needed: Bool[Array, " tokens"]
    temperatures: Float[Array, " tokens"]


# The inputs, the entropy, and the log of the softmax's divisor.
_Residuals = tuple[_Inputs, Float[Array, " tokens"], Float[Array, " tokens"]]

_TOKENS = spec("tokens")
_HIDDEN = spec("tokens", None)
_TABLE = spec("vocab", "embed")
_INPUTS = _Inputs._make((_HIDDEN, _TABLE, _TOKENS, _TOKENS, _TOKENS))


def precision_of(dtype: DTypeLike) -> lax.Precision | None:
    """The precision of the head's products. By default an accelerator rounds float32 operands."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def soft_capped(logits: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """Squeezes logits to between -`cap` and `cap`, as Gemma does. It comes before the temperature."""
    return cap * jnp.tanh(logits / cap) if cap else logits


def reference_logprobs(
    hidden: Float[Array, "tokens width"],
    table: Float[Array, "vocab width"],
    targets: Int[Array, " tokens"],
    temperature: float,
    softcap: float | None = None,
) -> LogprobsAndEntropy:
    """`target_logprobs` with all the logits at once. The kernel is tested against it."""
    logprobs = jax.nn.log_softmax(soft_capped(hidden @ table.T, softcap) / temperature)
    return jnp.take_along_axis(logprobs, targets[:, None], 1)[:, 0], -(jnp.exp(logprobs) * logprobs).sum(1)


def target_logprobs(
    hidden: Float[Array, "tokens width"],
    table: Float[Array, "vocab width"],
    targets: Int[Array, " tokens"],
    needed: Bool[Array, " tokens"],
    temperature: Float[Array, " tokens"] | float,
    layout: Layout,
    *,
    softcap: float | None = None,
) -> LogprobsAndEntropy:
    """log softmax(hidden table^T / temperature)[target] and the entropy, in float32; 0 where not `needed`.

    The logits are `soft_capped` first. The temperature gets no gradient.
    """
    temperatures = jnp.full(needed.shape, temperature, jnp.float32)
    return _logprobs(layout, softcap, _Inputs(hidden, table, targets, needed, temperatures))


class _Tiles:
    """One device's tokens, sorted with the needed ones first and cut into tiles, and its vocabulary, in chunks."""

    def __init__(self, inputs: _Inputs, layout: Layout, softcap: float | None) -> None:
        tokens = len(inputs.needed)
        self.softcap = softcap
        self.table = inputs.table
        self.dtype = inputs.hidden.dtype
        self.width_axes = layout.mesh_axes("embed")  # the mesh axes that split the table's width
        self.size = min(_TOKENS_PER_TILE[layout.platform], tokens)
        self.needed_count = (inputs.needed.sum() + self.size - 1) // self.size
        self.chunks = math.gcd(len(self.table), _VOCAB_CHUNKS)
        self.chunk_size = len(self.table) // self.chunks
        order = jnp.argsort(~inputs.needed, stable=True)
        self.inverse_order = jnp.argsort(order)
        self.order = jnp.pad(order, (0, round_up(tokens, self.size) - tokens))
        self.temperatures = inputs.temperatures[self.order][:, None]
        self.hidden = inputs.hidden[self.order]
        self.targets = inputs.targets[self.order]

    def read(self, x: Shaped[Array, " tokens *rest"], tile: Int[Array, ""]) -> Shaped[Array, " tile *rest"]:
        return lax.dynamic_slice_in_dim(x, tile * self.size, self.size)

    def write(
        self, x: Float[Array, "tokens width"], tile: Int[Array, ""], rows: Float[Array, "tile width"]
    ) -> Float[Array, "tokens width"]:
        return lax.dynamic_update_slice_in_dim(x, rows, tile * self.size, 0)

    def weights(self, chunk: Int[Array, ""]) -> Float[Array, "chunk width"]:
        """One chunk of the table, gathered to its whole width."""
        shard = lax.dynamic_slice_in_dim(self.table, chunk * self.chunk_size, self.chunk_size).astype(self.dtype)
        return lax.all_gather(shard, self.width_axes, axis=1, tiled=True) if self.width_axes else shard

    def target_columns(self, chunk: Int[Array, ""]) -> Int[Array, " tokens"]:
        """Each target's column in a chunk's logits. It is out of range if the target is in another chunk."""
        return self.targets - lax.axis_index("tensor") * len(self.table) - chunk * self.chunk_size

    def dot(self, subscripts: str, a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a, b, precision=precision_of(self.dtype), preferred_element_type=jnp.float32)

    def logits(
        self, hidden: Float[Array, "tile width"], weights: Float[Array, "chunk width"], tile: Int[Array, ""]
    ) -> Float[Array, "tile chunk"]:
        return soft_capped(self.dot("td,vd->tv", hidden, weights), self.softcap) / self.read(self.temperatures, tile)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _logprobs(layout: Layout, softcap: float | None, inputs: _Inputs) -> LogprobsAndEntropy:
    return _forward(layout, softcap, inputs)[0]


def _forward(layout: Layout, softcap: float | None, inputs: _Inputs) -> tuple[LogprobsAndEntropy, _Residuals]:
    def local(inputs: _Inputs) -> tuple[Array, ...]:
        tiles = _Tiles(inputs, layout, softcap)

        def chunk_statistics(chunk: Array) -> Float[Array, "3 tokens"]:
            """Within one chunk: the log-sum-exp of the logits, their mean under the softmax, and the target's logit."""
            weights = tiles.weights(chunk)
            columns = tiles.target_columns(chunk)

            def add_tile(tile: Array, statistics: Array) -> Array:
                logits = tiles.logits(tiles.read(tiles.hidden, tile), weights, tile)
                column = tiles.read(columns, tile)
                highest = logits.max(1, keepdims=True)
                exponentials = jnp.exp(logits - highest)
                total = exponentials.sum(1)
                target_logit = jnp.where(column[:, None] == jnp.arange(tiles.chunk_size), logits, 0).sum(1)
                log_z = highest[:, 0] + jnp.log(total)
                mean_logit = (exponentials * logits).sum(1) / total
                return tiles.write(statistics, tile, jnp.stack([log_z, mean_logit, target_logit], 1))

            return lax.fori_loop(0, tiles.needed_count, add_tile, jnp.zeros((len(tiles.hidden), 3), jnp.float32)).T

        statistics = lax.all_gather(lax.map(chunk_statistics, jnp.arange(tiles.chunks)), "tensor", tiled=True)
        chunk_log_z, chunk_mean_logit, chunk_target_logit = statistics.swapaxes(0, 1)
        log_z = jax.nn.logsumexp(chunk_log_z, axis=0)
        entropy = (jax.nn.softmax(chunk_log_z, axis=0) * (log_z - chunk_mean_logit)).sum(0)
        logprobs = chunk_target_logit.sum(0) - log_z
        return tuple(jnp.where(inputs.needed, x[tiles.inverse_order], 0) for x in (logprobs, entropy, log_z))

    logprobs, entropy, log_z = layout.per_device(local, (_INPUTS,), (_TOKENS,) * 3)(inputs)
    return (logprobs, entropy), (inputs, entropy, log_z)


def _backward(
    layout: Layout, softcap: float | None, residuals: _Residuals, cotangents: LogprobsAndEntropy
) -> tuple[tuple[Array | None, ...]]:
    def local(inputs: _Inputs, *per_token: Array) -> tuple[Array, Array]:
        tiles = _Tiles(inputs, layout, softcap)
        needed = jnp.arange(len(tiles.hidden)) < inputs.needed.sum()
        scalars = jnp.stack(per_token, 1)[tiles.order]

        def add_chunk(d_hidden: Array, chunk: Array) -> tuple[Array, Array]:
            weights = tiles.weights(chunk)
            columns = tiles.target_columns(chunk)

            def add_tile(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                d_hidden, d_weights = sums
                hidden = tiles.read(tiles.hidden, tile)
                entropy, log_z, d_logprob, d_entropy = tiles.read(scalars, tile).T[:, :, None]
                logits = tiles.logits(hidden, weights, tile)
                logprobs = logits - log_z
                is_target = tiles.read(columns, tile)[:, None] == jnp.arange(tiles.chunk_size)
                d_logits = jnp.where(is_target, d_logprob, 0)
                d_logits -= jnp.exp(logprobs) * (d_logprob + d_entropy * (logprobs + entropy))
                temperatures = tiles.read(tiles.temperatures, tile)
                d_logits /= temperatures
                if softcap:
                    d_logits *= 1 - (logits * temperatures / softcap) ** 2
                d_logits = jnp.where(tiles.read(needed, tile)[:, None], d_logits, 0).astype(tiles.dtype)
                d_tile_hidden = tiles.dot("tv,vd->td", d_logits, weights)
                if layout.platform == "cpu" and tiles.dtype == jnp.bfloat16:
                    d_tile_weights = tiles.dot("vt,td->vd", transposed(d_logits), hidden)
                else:
                    d_tile_weights = tiles.dot("tv,td->vd", d_logits, hidden)
                d_hidden = tiles.write(d_hidden, tile, tiles.read(d_hidden, tile) + d_tile_hidden)
                return d_hidden, d_weights + d_tile_weights

            zeros = jnp.zeros(weights.shape, jnp.float32)
            d_hidden, d_weights = lax.fori_loop(0, tiles.needed_count, add_tile, (d_hidden, zeros))
            if tiles.width_axes:
                d_weights = lax.psum_scatter(d_weights, tiles.width_axes, scatter_dimension=1, tiled=True)
            return d_hidden, d_weights

        d_hidden, d_table = lax.scan(add_chunk, jnp.zeros(tiles.hidden.shape, jnp.float32), jnp.arange(tiles.chunks))
        d_hidden = lax.psum(d_hidden[tiles.inverse_order], "tensor").astype(tiles.dtype)
        d_table = lax.psum(d_table.reshape(inputs.table.shape), layout.mesh_axes("copies"))
        return d_hidden, d_table.astype(inputs.table.dtype)

    run = layout.per_device(local, (_INPUTS, *(_TOKENS,) * 4), (_HIDDEN, _TABLE))
    d_hidden, d_table = run(*residuals, *cotangents)
    return (_Inputs._make((d_hidden, d_table, None, None, None)),)


_logprobs.defvjp(_forward, _backward)
