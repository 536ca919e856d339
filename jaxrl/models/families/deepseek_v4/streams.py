"""Hyper-connections: the residual is several streams, and each token decides how they feed a sublayer and mix.

Gates have tokens last, where an accelerator pads nothing.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxrl.models.families.deepseek_v4.architecture import V4Architecture
from jaxrl.models.parts.weight import param
from jaxrl.parallel.sharding import Layout

Streams = Float[Array, "streams tokens width"]


class StreamMerge(nnx.Module):
    """Gates the streams into one. `gate_counts` are the sizes of the sets of gates; each set has a scale of its own."""

    def __init__(self, arch: V4Architecture, gate_counts: tuple[int, ...]) -> None:
        self.arch = arch
        self.gate_counts = gate_counts
        self.fn = param((sum(gate_counts), arch.streams * arch.width), None, "embed", precise=True)
        self.base = param((sum(gate_counts),), None, precise=True, decayed=False)
        self.scale = param((len(gate_counts),), None, precise=True, decayed=False)

    def __call__(
        self, streams: Streams, layout: Layout
    ) -> tuple[Float[Array, "tokens width"], Float[Array, "gates tokens"]]:
        """Merges the streams by the first set of gates. Also returns the logits of the other sets."""
        count, _, width = streams.shape
        wide = streams.astype(jnp.float32)
        projection = layout.fetch(self.fn.get_value(), (None, "embed"), jnp.float32).reshape(-1, count, width)
        logits = jnp.einsum("std,gsd->gt", wide, projection, precision=lax.Precision.HIGHEST)
        logits = layout.constrain(logits, None, "tokens")
        logits *= lax.rsqrt(jnp.square(wide).mean((0, 2)) + self.arch.norm_eps)
        scale = jnp.concatenate([jnp.full(size, self.scale.get_value()[i]) for i, size in enumerate(self.gate_counts)])
        logits = logits * scale[:, None] + self.base.get_value()[:, None]
        gates = jax.nn.sigmoid(logits[:count]) + self.arch.stream_eps
        return (gates[..., None] * wide).sum(0).astype(streams.dtype), logits[count:]


class HyperConnection(StreamMerge):
    """Takes the place of a residual connection. Calling it gives a sublayer's input, and `add` takes its output."""

    def __init__(self, arch: V4Architecture) -> None:
        super().__init__(arch, (arch.streams, arch.streams, arch.streams**2))

    def add(
        self,
        streams: Streams,
        output: Float[Array, "tokens width"],
        logits: Float[Array, "gates tokens"],
        layout: Layout,
    ) -> Streams:
        """Mixes the streams, and adds a sublayer's `output` to each."""
        count = len(streams)
        output_gates = 2 * jax.nn.sigmoid(logits[:count])
        mix = self._sinkhorn(logits[count:].reshape(count, count, -1))
        mixed = (mix[..., None] * streams[:, None]).sum(0) + output_gates[..., None] * output
        return layout.constrain(mixed.astype(streams.dtype), None, "tokens", None)

    def _sinkhorn(self, logits: Float[Array, "source target tokens"]) -> Float[Array, "source target tokens"]:
        """Makes each token's matrix positive, with rows and columns that sum to about 1."""
        eps = self.arch.stream_eps

        def normalize(x: Array, axis: int) -> Array:
            return x / (x.sum(axis, keepdims=True) + eps)

        mix = normalize(jax.nn.softmax(logits, axis=1) + eps, 0)
        return lax.fori_loop(1, self.arch.sinkhorn_rounds, lambda _, mix: normalize(normalize(mix, 1), 0), mix)
