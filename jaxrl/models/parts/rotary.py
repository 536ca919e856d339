"""The rotary position embedding (RoPE): its frequencies under each kind of scaling, and the rotation itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl.errors import UserError
from jaxrl.kernels.fusion import computed_once
from jaxrl.parallel.sharding import Layout

# The cosine and the sine of each token's angle for each pair of channels. If pairs are adjacent, for each channel.
Rotation = tuple[Float[Array, "tokens ... angles"], Float[Array, "tokens ... angles"]]

_KINDS = "linear, dynamic, llama3, yarn, longrope, proportional"


@dataclass(frozen=True)
class Rope:
    """A rotary table with its scaling applied."""

    frequencies: tuple[float, ...]  # for each pair of channels
    gain: float  # on the cosines and sines
    max_positions: int
    adjacent_pairs: bool = False  # for `rotate_adjacent`, and not for `rotate`


def rotation_at(rope: Rope, positions: Int[Array, " tokens"], layout: Layout) -> Rotation:
    frequencies = np.repeat(rope.frequencies, 2 if rope.adjacent_pairs else 1)
    angles = positions[:, None, None] * jnp.asarray(frequencies, jnp.float32)
    rotation = jnp.cos(angles) * rope.gain, jnp.sin(angles) * rope.gain
    return computed_once(rotation, layout) if layout.for_sampling or layout.platform == "cpu" else rotation


def rotate(x: Float[Array, "tokens heads dim"], rotation: Rotation) -> Float[Array, "tokens heads dim"]:
    """Rotates a head's first channels: each in the first half of those together with the same one in the second."""
    cos, sin = rotation
    pairs = cos.shape[-1]
    first, second, *plain = jnp.split(x, [pairs] if 2 * pairs == x.shape[-1] else [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *plain], axis=-1).astype(x.dtype)


def rotate_adjacent(x: Float[Array, "tokens *heads dim"], rotation: Rotation) -> Float[Array, "tokens *heads dim"]:
    """Rotates a head's last channels, in adjacent pairs, as DeepSeek's models do."""
    cos, sin = rotation
    channels = cos.shape[-1]
    plain, rotary = jnp.split(x, [x.shape[-1] - channels], axis=-1)
    # Rolled, because a TPU would pad an axis of pairs from 2 to 128.
    partner = jnp.where(np.arange(channels) % 2, jnp.roll(rotary, 1, -1), -jnp.roll(rotary, -1, -1))
    return jnp.concatenate([plain, (rotary * cos + partner * sin).astype(x.dtype)], axis=-1)


def read_rope(rope: Mapping[str, Any], head_dim: int, max_positions: int) -> Rope:
    """Reads the `rope_parameters` of a Hugging Face config. `head_dim` counts only the channels that turn."""
    kind = rope["rope_type"]
    pairs = np.arange(head_dim // 2)
    frequencies = rope["rope_theta"] ** (-2 * pairs / head_dim)
    # Dynamic scaling changes nothing up to the trained length, which is as far as a run may go.
    if kind in ("default", "dynamic"):
        return Rope(tuple(frequencies.tolist()), 1.0, max_positions)
    if kind == "proportional":  # Only the fastest pairs turn.
        turning = pairs < int(rope.get("partial_rotary_factor", 1.0) * head_dim // 2)
        return Rope(tuple((frequencies * turning / rope.get("factor", 1.0)).tolist()), 1.0, max_positions)

    trained_length = rope.get("original_max_position_embeddings") or max_positions
    factor = rope.get("factor") or max_positions / trained_length
    if kind == "longrope":
        return _longrope(rope, frequencies, factor, trained_length, max_positions)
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
        raise UserError(f"Unsupported RoPE scaling {kind!r}. Supported: {_KINDS}.")
    slowed = np.clip(slowed, 0, 1)
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), gain, longest)


def _longrope(
    rope: Mapping[str, Any], frequencies: np.ndarray, factor: float, trained_length: int, max_positions: int
) -> Rope:
    """LongRoPE (arXiv 2402.13753), with its short factors.

    transformers takes the long ones for all of a sequence once it passes the trained length, which would make a
    token's probability depend on how many follow it. So a run may pass that length only if both are the same.
    """
    if len(rope["short_factor"]) != len(frequencies):
        raise UserError(f"The model's short_factor has {len(rope['short_factor'])} entries, not {len(frequencies)}.")
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained_length))
    longest = max_positions if rope["short_factor"] == rope["long_factor"] else trained_length
    return Rope(tuple((frequencies / rope["short_factor"]).tolist()), gain, longest)


def _pair_that_turns(turns: float, length: int, head_dim: int, theta: float) -> float:
    """The fractional index of the pair of channels that makes `turns` full turns over `length` positions."""
    return head_dim * math.log(length / (2 * math.pi * turns)) / (2 * math.log(theta))


def _yarn_gain(factor: float, mscale: float | None, mscale_all_dim: float | None) -> float:
    stretch = 0.1 * math.log(max(factor, 1))
    if mscale and mscale_all_dim:
        return (1 + stretch * mscale) / (1 + stretch * mscale_all_dim)
    return 1 + stretch
