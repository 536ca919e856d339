"""The gated delta rule by tokamax's Mosaic kernel, for training on TPU v6 and later.

That is its Kimi delta attention, with one gate for each head. Its own packing needs a fixed bound on a row's sequences
and pads each to whole chunks, so here a sequence starts with a decay that leaves nothing of the state.
"""

from importlib.util import find_spec

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxrl.kernels.linear.chunks import State, Tokens
from jaxrl.kernels.splash_mask import LANES

_FORGET = -30.0  # A lower one would cost precision, since the kernel sums the decays of a chunk.
_FIRST_GENERATION = 6


def can_run(key_dim: int, value_dim: int) -> bool:
    """Whether this process has such a TPU, and a tokamax with the kernel. Those for Python 3.11 lack it."""
    if key_dim % LANES or value_dim % LANES or jax.default_backend() != "tpu":
        return False
    if pltpu.get_tpu_info().generation < _FIRST_GENERATION or not find_spec("tokamax") or not find_spec("tokamax.ops"):
        return False
    import tokamax.ops

    return hasattr(tokamax.ops, "kimi_delta_attention")


def run_span(
    state: State, tokens: Tokens, starts: Bool[Array, "chunks chunk"], dtype: DTypeLike
) -> tuple[State, Float[Array, "chunks chunk heads value_dim"]]:
    """Takes the arguments of `chunks.run_span`."""
    from tokamax.ops import kimi_delta_attention

    def heads_first(x: Array) -> Array:
        return x.reshape(1, starts.size, *x.shape[2:]).transpose(2, 0, 1, *range(3, x.ndim))

    q, k = (jnp.repeat(x, len(state) // x.shape[2], axis=2) for x in (tokens.q, tokens.k))
    log_decay = jnp.where(starts[..., None], _FORGET, tokens.log_decay)
    out, last_state = kimi_delta_attention(
        *(heads_first(x.astype(dtype)) for x in (q, k, tokens.v)),
        heads_first(log_decay[..., None].astype(jnp.float32)),
        heads_first(tokens.beta.astype(jnp.float32)),
        scale=1.0,
        initial_state=state[None, None],
        output_final_state=True,
        per_channel_gate=False,
        implementation="mosaic",
    )
    return last_state[0, 0], out[:, 0].swapaxes(0, 1).reshape(tokens.v.shape)
