"""Dense attention over a batch of small tiles, in plain XLA. `gathered.py` makes the tiles."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl.kernels.blockwise import MASKED

Outputs = Float[Array, "tiles queries heads value_dim"]
LogZ = Float[Array, "tiles queries heads"]  # the log of each softmax's divisor
Gradients = tuple[
    Float[Array, "tiles queries heads dim"],
    Float[Array, "tiles keys kv_heads dim"],
    Float[Array, "tiles keys kv_heads value_dim"],
]


class Tiles(NamedTuple):
    q: Float[Array, "tiles queries heads dim"]
    k: Float[Array, "tiles keys kv_heads dim"]
    v: Float[Array, "tiles keys kv_heads value_dim"]
    mask: Bool[Array, "tiles queries keys"]


class TileKernel(NamedTuple):
    """Its functions have the signatures of `forward` and `backward` below."""

    forward: Callable[..., tuple[Array, Array]]
    backward: Callable[..., tuple[Array, Array, Array]]
    rows_per_call: int  # queries times heads, over all tiles


def forward(tiles: Tiles, scale: float) -> tuple[Outputs, LogZ]:
    """A query that sees no key of its tile gets some finite output, and a `LogZ` of `MASKED`."""
    scores = _scores(tiles, scale)
    log_z = jax.nn.logsumexp(scores, axis=-1)
    out = _dot("thgqk,tkhd->tqhgd", jnp.exp(scores - log_z[..., None]), tiles.v)
    by_head = tiles.q.shape[:3]
    return out.reshape(*by_head, -1), log_z.transpose(0, 3, 1, 2).reshape(by_head)


def backward(tiles: Tiles, scale: float, out: Outputs, log_z: LogZ, d_out: Outputs) -> Gradients:
    """Each tile's terms of the gradients. `out` and `log_z` are over all of a query's keys, in other tiles too."""

    def by_score(x: LogZ) -> Array:
        return _grouped(x[..., None], tiles).transpose(0, 2, 3, 1, 4)

    delta = (out.astype(jnp.float32) * d_out).sum(-1)
    d_out = _grouped(d_out, tiles)
    probs = jnp.exp(_scores(tiles, scale) - by_score(log_z))
    d_scores = probs * (_dot("tqhgd,tkhd->thgqk", d_out, tiles.v) - by_score(delta)) * scale
    return (
        _dot("thgqk,tkhd->tqhgd", d_scores, tiles.k).reshape(tiles.q.shape),
        _dot("thgqk,tqhgd->tkhd", d_scores, _grouped(tiles.q, tiles)),
        _dot("thgqk,tqhgd->tkhd", probs, d_out),
    )


PLAIN = TileKernel(forward, backward, rows_per_call=2**14)  # few, since all their scores are held


def _scores(tiles: Tiles, scale: float) -> Float[Array, "tiles kv_heads group queries keys"]:
    scores = _dot("tqhgd,tkhd->thgqk", _grouped(tiles.q, tiles), tiles.k) * scale
    return jnp.where(tiles.mask[:, None, None], scores, MASKED)


def _grouped(
    x: Float[Array, "tiles queries heads width"], tiles: Tiles
) -> Float[Array, "tiles queries kv_heads group width"]:
    return x.reshape(*x.shape[:2], tiles.k.shape[2], -1, x.shape[3])


def _dot(subscripts: str, a: Array, b: Array) -> Array:
    """In `b`'s type, summed in float32."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.float32)
