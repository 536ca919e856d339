"""The head with the loss inside it, so that each logit is computed once.

A tile of tokens meets the whole vocabulary, and the loss's slopes at those tokens give both gradients at once: three
products, where `head.py` takes four. That needs a loss that is a sum over tokens, and room for the gathered table.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxrl.kernels import head
from jaxrl.kernels.head import HeadInputs, Tiles
from jaxrl.parallel.sharding import Layout, spec

# From a tile's log-probabilities, its entropies, its part of `per_token`, and `shared`, to the sum of its losses.
TileLoss = Callable[[Float[Array, " tile"], Float[Array, " tile"], Any, Any], Float[Array, ""]]
_Results = tuple[Float[Array, ""], Float[Array, " tokens"], Float[Array, " tokens"]]
_Gradients = tuple[Float[Array, "tokens width"], Float[Array, "vocab width"]]

_MOST_LOGITS = 2**28  # in a tile
# Bytes of a gathered table and its gradient. A larger one belongs to a model whose head is a small part of its work.
_MOST_GATHERED = {"cpu": 2**31, "gpu": 2**31, "tpu": 2**29}


def can_fuse(vocab: int, width: int, layout: Layout, *, trained: bool) -> bool:
    """Whether a device has room for its part of the table at the whole width, with its gradient if it is `trained`."""
    return layout.shards("embed") == 1 or _table_bytes(vocab, width, layout, trained) <= _MOST_GATHERED[layout.platform]


def scratch_bytes(vocab: int, width: int, tokens: int, layout: Layout, *, trained: bool) -> int:
    """What a device holds during `fused_loss`, with `tokens` of its own."""
    own_vocab = vocab // layout.shards("vocab")
    logits = min(tokens, _tile_size(own_vocab, layout)) * own_vocab
    return _table_bytes(vocab, width, layout, trained) + logits * (4 + np.dtype(layout.dtype).itemsize)


def fused_loss(
    tile_loss: TileLoss,
    per_token: PyTree[Array],
    shared: PyTree[Array],
    hidden: Float[Array, "tokens width"],
    table: Float[Array, "vocab width"],
    targets: Int[Array, " tokens"],
    needed: Bool[Array, " tokens"],
    temperatures: Float[Array, " tokens"],
    layout: Layout,
    *,
    softcap: float | None = None,
) -> _Results:
    """The sum of `tile_loss` over all tiles, and the results of `target_logprobs`. Only the sum has a gradient.

    A tile may also hold tokens that are not `needed`, to which `tile_loss` must give no loss.
    """
    inputs = HeadInputs(hidden, table, targets, needed, temperatures)
    loss, logprobs, entropy = _loss(tile_loss, layout, softcap, inputs, per_token, shared)
    return loss, lax.stop_gradient(logprobs), lax.stop_gradient(entropy)


def _table_bytes(vocab: int, width: int, layout: Layout, trained: bool) -> int:
    gradient_itemsize = 4 if trained else 0
    return vocab // layout.shards("vocab") * width * (np.dtype(layout.dtype).itemsize + gradient_itemsize)


def _tile_size(own_vocab: int, layout: Layout) -> int:
    return min(head.TOKENS_PER_TILE[layout.platform], 1 << ((_MOST_LOGITS // own_vocab).bit_length() - 1))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _loss(
    tile_loss: TileLoss, layout: Layout, softcap: float | None, inputs: HeadInputs, per_token: PyTree, shared: PyTree
) -> _Results:
    return _forward(tile_loss, layout, softcap, inputs, per_token, shared)[0]


def _forward(
    tile_loss: TileLoss, layout: Layout, softcap: float | None, inputs: HeadInputs, per_token: PyTree, shared: PyTree
) -> tuple[_Results, _Gradients]:
    vocab_axes = layout.mesh_axes("vocab")

    def local(inputs: HeadInputs, per_token: PyTree, shared: PyTree) -> tuple[_Results, tuple[Array, Array]]:
        tiles = Tiles(inputs, layout, softcap, _tile_size(len(inputs.table), layout), chunks=1)
        weights = tiles.weights(0)
        columns = tiles.target_columns(0)
        per_token = jax.tree.map(tiles.sort, per_token)

        def add_tile(tile: Array, sums: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            loss, results, d_hidden, d_weights = sums
            hidden = tiles.read(tiles.hidden, tile)
            column = tiles.read(columns, tile)
            logits = tiles.logits(hidden, weights, tile)
            statistics = head.chunk_statistics(logits, column)[None]
            if vocab_axes:
                statistics = lax.all_gather(statistics, vocab_axes, tiled=True)
            logprobs, entropy, log_z = head.merge_chunks(statistics)
            own = jax.tree.map(lambda array: tiles.read(array, tile), per_token)
            more_loss, slopes = jax.value_and_grad(tile_loss, (0, 1))(logprobs, entropy, own, shared)
            d_logits = tiles.logits_gradient(logits, column, jnp.stack([entropy, log_z, *slopes], 1), tile)
            d_tile_hidden, d_tile_weights = tiles.operand_gradients(d_logits, hidden, weights)
            return (
                loss + more_loss,
                tiles.write(results, tile, jnp.stack([logprobs, entropy], 1)),
                tiles.write(d_hidden, tile, d_tile_hidden),
                d_weights + d_tile_weights,
            )

        count = tiles.needed_count
        if vocab_axes and tiles.width_axes:  # The loop has a collective in it, so all devices take as many turns.
            count = lax.pmax(count, tiles.width_axes)
        shapes = ((), (len(tiles.hidden), 2), tiles.hidden.shape, weights.shape)
        zeros = tuple(jnp.zeros(shape, jnp.float32) for shape in shapes)
        loss, results, d_hidden, d_weights = lax.fori_loop(0, count, add_tile, zeros)
        logprobs, entropy = jnp.where(inputs.needed, tiles.unsort(results).T, 0)
        gradients = tiles.whole_gradients(d_hidden, tiles.scattered(d_weights))
        return (lax.psum(loss, layout.mesh_axes("tokens")), logprobs, entropy), gradients

    tokens = spec("tokens")
    out_specs = ((spec(), tokens, tokens), (head.INPUT_SPECS.hidden, head.INPUT_SPECS.table))
    return layout.per_device(local, (head.INPUT_SPECS, tokens, spec()), out_specs)(inputs, per_token, shared)


def _backward(
    tile_loss: TileLoss, layout: Layout, softcap: float | None, gradients: _Gradients, cotangents: _Results
) -> tuple[tuple[Array | None, ...], None, None]:
    d_loss, _, _ = cotangents
    d_hidden, d_table = (gradient * d_loss.astype(gradient.dtype) for gradient in gradients)
    return HeadInputs._make((d_hidden, d_table, None, None, None)), None, None


_loss.defvjp(_forward, _backward)
