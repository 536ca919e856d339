"""The rotary position embedding (RoPE): its frequencies under each kind of scaling, and the rotation itself."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl.errors import UserError
from jaxrl.models.architecture import Architecture

# The cosine and the sine of each token's angle for each pair of channels.
Rotation = tuple[Float[Array, "tokens 1 pairs"], Float[Array, "tokens 1 pairs"]]


def rotation_at(arch: Architecture, positions: Int[Array, " tokens"]) -> Rotation:
    angles = positions[:, None, None] * jnp.asarray(arch.rope_frequencies, jnp.float32)
    return jnp.cos(angles) * arch.rope_gain, jnp.sin(angles) * arch.rope_gain


def rotate(x: Float[Array, "tokens heads dim"], rotation: Rotation) -> Float[Array, "tokens heads dim"]:
    """Rotates each channel of a head's first half together with the same channel of its second half."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class Rope(NamedTuple):
    """A rotary embedding with its scaling applied."""

    frequencies: tuple[float, ...]  # for each pair of channels
    gain: float  # on the cosines and sines
    max_positions: int


def read_rope(rope: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    """Reads the `rope_parameters` of a Hugging Face config."""
    kind = rope["rope_type"]
    pairs = np.arange(head_dim // 2)
    frequencies = rope["rope_theta"] ** (-2 * pairs / head_dim)
    # Dynamic scaling changes nothing up to the trained length, which is as far as a run may go.
    if kind in ("default", "dynamic"):
        return Rope(tuple(frequencies.tolist()), 1.0, max_positions)

    trained_length = rope.get("original_max_position_embeddings") or max_positions
    factor = rope.get("factor") or max_positions / trained_length
    longest = max(max_positions, int(trained_length * factor))
    gain = 1.0
    # `slowed` runs from 0, for a frequency that stays, to 1, for one that is divided by `factor`.
    if kind == "linear":
        slowed = np.ones(len(pairs))
    elif kind == "llama3":
        turns = trained_length * frequencies / (2 * math.pi)
        slowed = (rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        longest = max_positions
    elif kind == "yarn":  # arXiv 2309.00071
        fast = _pair_that_turns(rope.get("beta_fast") or 32, trained_length, head_dim, rope["rope_theta"])
        slow = _pair_that_turns(rope.get("beta_slow") or 1, trained_length, head_dim, rope["rope_theta"])
        if rope.get("truncate", True):
            fast = math.floor(fast)
            slow = math.ceil(slow)
        fast = max(fast, 0)
        slow = min(slow, head_dim - 1)
        slowed = (pairs - fast) / max(slow - fast, 1e-3)
        gain = rope.get("attention_factor") or _yarn_gain(factor, rope.get("mscale"), rope.get("mscale_all_dim"))
    else:
        raise UserError(f"Unsupported RoPE scaling {kind!r}. Supported: linear, dynamic, llama3, yarn.")
    slowed = np.clip(slowed, 0, 1)
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), gain, longest)


def _pair_that_turns(turns: float, length: int, head_dim: int, theta: float) -> float:
    """The fractional index of the pair of channels that makes `turns` full turns over `length` positions."""
    return head_dim * math.log(length / (2 * math.pi * turns)) / (2 * math.log(theta))


def _yarn_gain(factor: float, mscale: float | None, mscale_all_dim: float | None) -> float:
    stretch = 0.1 * math.log(max(factor, 1))
    if mscale and mscale_all_dim:
        return (1 + stretch * mscale) / (1 + stretch * mscale_all_dim)
    return 1 + stretch
