"""Dense attention over a batch of tiles, by tokamax's flash attention. The functions are as in `kernels/tiles.py`."""

from typing import Any

import jax.numpy as jnp
import tokamax
from tokamax.ops.gpu import PallasMosaicFlashAttention, PallasTritonFlashAttention

from jaxrl.kernels.blockwise import MASKED
from jaxrl.kernels.gpu_libraries import BLACKWELL, HOPPER, generation
from jaxrl.kernels.tiles import Gradients, LogZ, Outputs, TileKernel, Tiles

_MOSAIC_WIDTHS = (64, 128)  # With wider heads, the sums of its backward pass fill the registers.


def forward(tiles: Tiles, scale: float) -> tuple[Outputs, LogZ]:
    # tokamax has tuned none of our shapes, and would log each one that it looks up.
    with tokamax.config.ignore_autotuning_cache(True):
        out, (highest, total) = _operation(tiles)(*tiles[:3], **_options(tiles, scale), return_residuals=True)
    return out, jnp.maximum(highest + jnp.log(total), MASKED).mT


def backward(tiles: Tiles, scale: float, out: Outputs, log_z: LogZ, d_out: Outputs) -> Gradients:
    operation = _operation(tiles)
    bound = operation.bind(*tiles[:3], **_options(tiles, scale))
    # The kernel takes exp(score - highest) / total as a probability.
    highest_and_total = (log_z.mT, jnp.ones_like(log_z.mT))
    with tokamax.config.ignore_autotuning_cache(True):
        gradients = operation.vjp(highest_and_total, out, d_out, *bound.args, **bound.kwargs)
    return gradients["q"], gradients["k"], gradients["v"]


FUSED = TileKernel(forward, backward, rows_per_call=2**16)  # some thread blocks for every multiprocessor


def _operation(tiles: Tiles) -> Any:
    """Mosaic's kernels for Ampere are experimental. Triton's run on any GPU from Ampere on."""
    if generation() in (HOPPER, BLACKWELL) and all(x.shape[3] in _MOSAIC_WIDTHS for x in (tiles.k, tiles.v)):
        return PallasMosaicFlashAttention()
    return PallasTritonFlashAttention()


def _options(tiles: Tiles, scale: float) -> dict[str, Any]:
    return {"mask": tiles.mask[:, None], "logits_scale": float(scale), "logits_dtype": jnp.float32}
