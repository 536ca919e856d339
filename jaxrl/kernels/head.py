"""Log-probabilities of target tokens, without ever holding tokens x vocabulary.

The outer loop gathers one chunk of the vocabulary at a time. The inner loop visits only the tiles of tokens that are
needed; it has no collective in it, so each device runs its own number of iterations. The backward pass recomputes
each tile of logits; `fused_head.py` does not, where it can be used.
Products are taken in the type of the hidden states, and summed in float32.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from jaxrl.kernels import matmul
from jaxrl.parallel.sharding import Layout, round_up, spec

TOKENS_PER_TILE = {"cpu": 256, "gpu": 2048, "tpu": 1024}
_VOCAB_CHUNKS = 16

LogprobsAndEntropy = tuple[Float[Array, " tokens"], Float[Array, " tokens"]]


class HeadInputs(NamedTuple):
    hidden: Float[Array, "tokens width"]
    table: Float[Array, "vocab table_width"]  # on one device, only a part of the width
    targets: Int[Array, " tokens"]
    needed: Bool[Array, " tokens"]
    temperatures: Float[Array, " tokens"]


# The inputs, the entropy, and the log of the softmax's divisor.
_Residuals = tuple[HeadInputs, Float[Array, " tokens"], Float[Array, " tokens"]]

_TOKENS = spec("tokens")
_HIDDEN = spec("tokens", None)
_TABLE = spec("vocab", "embed")
INPUT_SPECS = HeadInputs._make((_HIDDEN, _TABLE, _TOKENS, _TOKENS, _TOKENS))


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
    temperature: Float[ArrayLike, "tokens 1"] | float,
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
    return _logprobs(layout, softcap, HeadInputs(hidden, table, targets, needed, temperatures))


class Tiles:
    """One device's tokens, sorted with the needed ones first and cut into tiles, and its vocabulary, in chunks."""

    def __init__(self, inputs: HeadInputs, layout: Layout, softcap: float | None, size: int, chunks: int) -> None:
        tokens = len(inputs.needed)
        self.layout = layout
        self.softcap = softcap
        self.table = inputs.table
        self.dtype = inputs.hidden.dtype
        self.width_axes = layout.mesh_axes("embed")  # the mesh axes that split the table's width
        self.size = min(size, tokens)
        self.needed_count = (inputs.needed.sum() + self.size - 1) // self.size
        self.chunks = math.gcd(len(self.table), chunks)
        self.chunk_size = len(self.table) // self.chunks
        self._order = jnp.argsort(~inputs.needed, stable=True)
        self.needed = self.sort(inputs.needed)
        self.temperatures = jnp.where(self.needed, self.sort(inputs.temperatures), 1)[:, None]
        self.hidden = self.sort(inputs.hidden)
        self.targets = self.sort(inputs.targets)

    def sort(self, x: Shaped[Array, " tokens *rest"]) -> Shaped[Array, " padded *rest"]:
        """Puts `x` in the tiles' order, with zeros up to the end of the last tile."""
        padding = round_up(len(x), self.size) - len(x)
        return jnp.pad(x[self._order], [(0, padding)] + [(0, 0)] * (x.ndim - 1))

    def unsort(self, x: Shaped[Array, " padded *rest"]) -> Shaped[Array, " tokens *rest"]:
        return x[jnp.argsort(self._order)]

    def read(self, x: Shaped[Array, " tokens *rest"], tile: Int[Array, ""]) -> Shaped[Array, " tile *rest"]:
        return lax.dynamic_slice_in_dim(x, tile * self.size, self.size)

    def write(
        self, x: Float[Array, "tokens width"], tile: Int[Array, ""], rows: Float[Array, "tile width"]
    ) -> Float[Array, "tokens width"]:
        return lax.dynamic_update_slice_in_dim(x, rows, tile * self.size, 0)

    def weights(self, chunk: Int[Array, ""] | int) -> Float[Array, "chunk width"]:
        """One chunk of the table, gathered to its whole width."""
        shard = lax.dynamic_slice_in_dim(self.table, chunk * self.chunk_size, self.chunk_size).astype(self.dtype)
        return lax.all_gather(shard, self.width_axes, axis=1, tiled=True) if self.width_axes else shard

    def target_columns(self, chunk: Int[Array, ""] | int) -> Int[Array, " tokens"]:
        """Each target's column in a chunk's logits. It is out of range if the target is in another chunk."""
        return self.targets - lax.axis_index("tensor") * len(self.table) - chunk * self.chunk_size

    def logits(
        self, hidden: Float[Array, "tile width"], weights: Float[Array, "chunk width"], tile: Int[Array, ""]
    ) -> Float[Array, "tile chunk"]:
        return soft_capped(self._dot("td,vd->tv", hidden, weights), self.softcap) / self.read(self.temperatures, tile)

    def logits_gradient(
        self,
        logits: Float[Array, "tile chunk"],
        column: Int[Array, " tile"],
        scalars: Float[Array, "tile 4"],
        tile: Int[Array, ""],
    ) -> Float[Array, "tile chunk"]:
        """With respect to the products, before the cap and the temperature.

        `scalars` are each token's entropy, the log of its softmax's divisor, and the slopes of the loss in its
        log-probability and in its entropy.
        """
        entropy, log_z, d_logprob, d_entropy = scalars.T[:, :, None]
        logprobs = logits - log_z
        d_logits = jnp.where(column[:, None] == jnp.arange(self.chunk_size), d_logprob, 0)
        d_logits -= jnp.exp(logprobs) * (d_logprob + d_entropy * (logprobs + entropy))
        temperatures = self.read(self.temperatures, tile)
        d_logits /= temperatures
        if self.softcap:
            d_logits *= 1 - (logits * temperatures / self.softcap) ** 2
        return jnp.where(self.read(self.needed, tile)[:, None], d_logits, 0).astype(self.dtype)

    def operand_gradients(
        self,
        d_logits: Float[Array, "tile chunk"],
        hidden: Float[Array, "tile width"],
        weights: Float[Array, "chunk width"],
    ) -> tuple[Float[Array, "tile width"], Float[Array, "chunk width"]]:
        d_hidden = self._dot("tv,vd->td", d_logits, weights)
        if self.layout.platform == "cpu" and self.dtype == jnp.bfloat16 and matmul.cpu_multiplies_bfloat16():
            return d_hidden, self._dot("vt,td->vd", matmul.transposed(d_logits), hidden)
        return d_hidden, self._dot("tv,td->vd", d_logits, hidden)

    def scattered(self, d_weights: Float[Array, "chunk width"]) -> Float[Array, "chunk table_width"]:
        """The reverse of `weights`: sums over the devices that share a chunk, and leaves each its part."""
        if not self.width_axes:
            return d_weights
        return lax.psum_scatter(d_weights, self.width_axes, scatter_dimension=1, tiled=True)

    def whole_gradients(
        self, d_hidden: Float[Array, "padded width"], d_table: Float[Array, "vocab table_width"]
    ) -> tuple[Float[Array, "tokens width"], Float[Array, "vocab table_width"]]:
        """Adds the other devices' terms, and gives both the order and the type of the inputs."""
        d_hidden = lax.psum(self.unsort(d_hidden), self.layout.mesh_axes("vocab"))
        d_table = lax.psum(d_table, self.layout.mesh_axes("copies"))
        return d_hidden.astype(self.dtype), d_table.astype(self.table.dtype)

    def _dot(self, subscripts: str, a: Array, b: Array) -> Array:
        if self.layout.platform == "cpu" and not matmul.cpu_multiplies_bfloat16():
            a = a.astype(jnp.float32)
            b = b.astype(jnp.float32)
        return jnp.einsum(subscripts, a, b, precision=precision_of(self.dtype), preferred_element_type=jnp.float32)


def chunk_statistics(logits: Float[Array, "tile chunk"], column: Int[Array, " tile"]) -> Float[Array, "tile 3"]:
    """Within one chunk: the log-sum-exp of the logits, their mean under the softmax, and the target's logit or 0."""
    highest = logits.max(1, keepdims=True)
    exponentials = jnp.exp(logits - highest)
    total = exponentials.sum(1)
    target_logit = jnp.where(column[:, None] == jnp.arange(logits.shape[1]), logits, 0).sum(1)
    return jnp.stack([highest[:, 0] + jnp.log(total), (exponentials * logits).sum(1) / total, target_logit], 1)


def merge_chunks(statistics: Float[Array, "chunks tokens 3"]) -> tuple[Float[Array, " tokens"], ...]:
    """The target's log-probability, the entropy, and the log of the softmax's divisor."""
    chunk_log_z, chunk_mean_logit, chunk_target_logit = jnp.moveaxis(statistics, 2, 0)
    log_z = jax.nn.logsumexp(chunk_log_z, axis=0)
    entropy = (jax.nn.softmax(chunk_log_z, axis=0) * (log_z - chunk_mean_logit)).sum(0)
    return chunk_target_logit.sum(0) - log_z, entropy, log_z


def _chunked(inputs: HeadInputs, layout: Layout, softcap: float | None) -> Tiles:
    return Tiles(inputs, layout, softcap, TOKENS_PER_TILE[layout.platform], _VOCAB_CHUNKS)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _logprobs(layout: Layout, softcap: float | None, inputs: HeadInputs) -> LogprobsAndEntropy:
    return _forward(layout, softcap, inputs)[0]


def _forward(layout: Layout, softcap: float | None, inputs: HeadInputs) -> tuple[LogprobsAndEntropy, _Residuals]:
    def local(inputs: HeadInputs) -> tuple[Array, ...]:
        tiles = _chunked(inputs, layout, softcap)

        def visit_chunk(chunk: Array) -> Float[Array, "3 tokens"]:
            weights = tiles.weights(chunk)
            columns = tiles.target_columns(chunk)

            def add_tile(tile: Array, statistics: Array) -> Array:
                logits = tiles.logits(tiles.read(tiles.hidden, tile), weights, tile)
                return tiles.write(statistics, tile, chunk_statistics(logits, tiles.read(columns, tile)))

            return lax.fori_loop(0, tiles.needed_count, add_tile, jnp.zeros((len(tiles.hidden), 3), jnp.float32)).T

        statistics = lax.all_gather(lax.map(visit_chunk, jnp.arange(tiles.chunks)), "tensor", tiled=True)
        return tuple(jnp.where(inputs.needed, tiles.unsort(x), 0) for x in merge_chunks(statistics.mT))

    logprobs, entropy, log_z = layout.per_device(local, (INPUT_SPECS,), (_TOKENS,) * 3)(inputs)
    return (logprobs, entropy), (inputs, entropy, log_z)


def _backward(
    layout: Layout, softcap: float | None, residuals: _Residuals, cotangents: LogprobsAndEntropy
) -> tuple[tuple[Array | None, ...]]:
    def local(inputs: HeadInputs, *per_token: Array) -> tuple[Array, Array]:
        tiles = _chunked(inputs, layout, softcap)
        scalars = tiles.sort(jnp.stack(per_token, 1))

        def add_chunk(d_hidden: Array, chunk: Array) -> tuple[Array, Array]:
            weights = tiles.weights(chunk)
            columns = tiles.target_columns(chunk)

            def add_tile(tile: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
                d_hidden, d_weights = sums
                hidden = tiles.read(tiles.hidden, tile)
                logits = tiles.logits(hidden, weights, tile)
                d_logits = tiles.logits_gradient(logits, tiles.read(columns, tile), tiles.read(scalars, tile), tile)
                d_tile_hidden, d_tile_weights = tiles.operand_gradients(d_logits, hidden, weights)
                d_hidden = tiles.write(d_hidden, tile, tiles.read(d_hidden, tile) + d_tile_hidden)
                return d_hidden, d_weights + d_tile_weights

            zeros = jnp.zeros(weights.shape, jnp.float32)
            d_hidden, d_weights = lax.fori_loop(0, tiles.needed_count, add_tile, (d_hidden, zeros))
            return d_hidden, tiles.scattered(d_weights)

        d_hidden, d_table = lax.scan(add_chunk, jnp.zeros(tiles.hidden.shape, jnp.float32), jnp.arange(tiles.chunks))
        return tiles.whole_gradients(d_hidden, d_table.reshape(inputs.table.shape))

    run = layout.per_device(local, (INPUT_SPECS, *(_TOKENS,) * 4), (_HIDDEN, _TABLE))
    d_hidden, d_table = run(*residuals, *cotangents)
    return (HeadInputs._make((d_hidden, d_table, None, None, None)),)


_logprobs.defvjp(_forward, _backward)
