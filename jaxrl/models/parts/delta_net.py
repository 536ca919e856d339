"""Gated DeltaNet (arXiv 2412.06464): linear attention, with a state of fixed size in place of keys and values.

Checkpoints fuse the queries, keys and values of `in_proj_qkv` and `conv1d`. Here they are apart, so that the tensor
axis splits each by its heads.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxrl.kernels.linear import fused
from jaxrl.kernels.linear.convolution import cached_convolution, describe_convolution, packed_convolution
from jaxrl.kernels.linear.delta_rule import cached_delta_rule, describe_delta_rule, packed_delta_rule
from jaxrl.kernels.paged.types import CacheArray, CacheSize
from jaxrl.models.architecture import Architecture, MixerSpec
from jaxrl.models.checkpoints.fused import Fused
from jaxrl.models.parts.call import LayerCall
from jaxrl.models.parts.linear import Linear
from jaxrl.models.parts.norms import RMSNorm
from jaxrl.models.parts.weight import param
from jaxrl.parallel.mesh import Dimension, Dimensions
from jaxrl.parallel.sharding import Layout

FUSED_PROJECTIONS = (
    Fused("in_proj_qkv.weight", ("in_proj_q.weight", "in_proj_k.weight", "in_proj_v.weight")),
    Fused("conv1d.weight", ("q_conv.weight", "k_conv.weight", "v_conv.weight")),
)


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(MixerSpec):
    """`heads` are those of the values, and of the state."""

    module_name = "linear_attn"
    shares_prompts = False  # The state runs along the row, so a response must follow its own prompt.

    window: int | None = 0
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolutions

    def build(self, arch: Architecture) -> "DeltaNet":
        return DeltaNet(arch, self)

    def dimensions(self) -> Dimensions:
        return {"number of key heads in linear attention": Dimension("heads", self.key_heads)}

    def describe_cache(self, size: CacheSize, layout: Layout) -> dict[str, CacheArray]:
        return {
            "queries": describe_convolution(size, self.key_width, self.taps, layout),
            "keys": describe_convolution(size, self.key_width, self.taps, layout),
            "values": describe_convolution(size, self.output_width, self.taps, layout),
            "state": describe_delta_rule(size, self.heads, self.key_dim, self.value_dim),
        }

    def kernel_name(self, platform: str) -> str:
        is_fused = platform == "tpu" and fused.can_run(self.key_dim, self.value_dim)
        return "gated delta rule (tokamax)" if is_fused else "gated delta rule"

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def query_width(self) -> int:
        """Queries, keys and values together: none of them leaves its context shard."""
        return 2 * self.key_width + self.output_width

    @property
    def output_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def key_value_width(self) -> int:
        return 0

    @property
    def state_width(self) -> int:
        return self.heads * self.key_dim * self.value_dim

    def keys_scored(self, row_length: int, sequence_length: int, layout: Layout) -> float:
        return 0.0


class CausalConvolution(nnx.Module):
    """Mixes each channel over the last few tokens of its sequence, and applies SiLU."""

    def __init__(self, channels: int, taps: int, cache_name: str) -> None:
        self.cache_name = cache_name
        self.weight = param((channels, 1, taps), "heads", None, None, precise=True)

    def __call__(self, x: Float[Array, "tokens channels"], call: LayerCall) -> Float[Array, "tokens channels"]:
        weight = self.weight.get_value()[:, 0]
        batch = call.inputs.batch
        if batch is None:
            mixed = packed_convolution(x, weight, call.inputs.positions, call.layout)
        else:
            name = self.cache_name
            mixed, call.cache[name] = cached_convolution(x, weight, batch, call.cache[name], call.layout)
        return jax.nn.silu(mixed).astype(x.dtype)


class DeltaNet(nnx.Module):
    def __init__(self, arch: Architecture, spec: DeltaNetSpec) -> None:
        self.spec = spec

        def projection(width: int) -> Linear:
            return Linear((width, arch.width), ("heads", "embed"))

        self.in_proj_q = projection(spec.key_width)
        self.in_proj_k = projection(spec.key_width)
        self.in_proj_v = projection(spec.output_width)
        self.q_conv = CausalConvolution(spec.key_width, spec.taps, "queries")
        self.k_conv = CausalConvolution(spec.key_width, spec.taps, "keys")
        self.v_conv = CausalConvolution(spec.output_width, spec.taps, "values")
        self.in_proj_b = projection(spec.heads)  # how strongly a token writes to the state
        self.in_proj_a = projection(spec.heads)  # with the next two, how fast the state decays
        self.dt_bias = param((spec.heads,), "heads", precise=True, decayed=False)
        self.A_log = param((spec.heads,), "heads", precise=True, decayed=False)
        self.in_proj_z = projection(spec.output_width)  # the output's gate
        self.norm = RMSNorm(spec.value_dim, arch.norm_eps)
        self.out_proj = Linear((arch.width, spec.output_width), ("embed", "heads"))

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        spec = self.spec
        layout = call.layout
        queries = self.q_conv(self.in_proj_q(x, layout), call).reshape(len(x), spec.key_heads, -1)
        keys = self.k_conv(self.in_proj_k(x, layout), call).reshape(len(x), spec.key_heads, -1)
        values = self.v_conv(self.in_proj_v(x, layout), call).reshape(len(x), spec.heads, -1)
        queries = (_unit_length(queries) * spec.key_dim**-0.5).astype(x.dtype)
        keys = _unit_length(keys).astype(x.dtype)
        beta = jax.nn.sigmoid(self.in_proj_b(x, layout).astype(jnp.float32))
        step = jax.nn.softplus(self.in_proj_a(x, layout).astype(jnp.float32) + self.dt_bias.get_value())
        log_decay = -jnp.exp(self.A_log.get_value().astype(jnp.float32)) * step

        batch = call.inputs.batch
        if batch is None:
            mixed = packed_delta_rule(queries, keys, values, log_decay, beta, call.inputs.positions, layout)
        else:
            states = call.cache["state"]
            mixed, call.cache["state"] = cached_delta_rule(
                queries, keys, values, log_decay, beta, batch, states, layout
            )
        gates = jax.nn.silu(self.in_proj_z(x, layout).astype(jnp.float32))
        return self.out_proj((self.norm(mixed).reshape(len(x), -1) * gates).astype(x.dtype), layout)


def _unit_length(x: Float[Array, "tokens heads dim"]) -> Float[Array, "tokens heads dim"]:
    """The result is float32."""
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.square(wide).sum(-1, keepdims=True) + 1e-6)
