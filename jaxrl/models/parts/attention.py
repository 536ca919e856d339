"""Grouped-query attention with a rotary embedding."""

from collections.abc import Callable

from flax import nnx
from jaxtyping import Array, Float

from jaxrl.kernels.paged.types import LayerCache
from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.linear import Linear
from jaxrl.models.parts.norms import RMSNorm
from jaxrl.models.parts.rotary import Rotation, rotate
from jaxrl.parallel.sharding import Layout

# Takes rotated queries, rotated keys and values. Returns the output and, in sampling, the layer's new cache.
Attend = Callable[[Array, Array, Array], tuple[Array, LayerCache | None]]


class Attention(nnx.Module):
    """The projections around attention. The caller's `attend` works over packed rows, or over the sampler's cache."""

    def __init__(self, arch: Architecture) -> None:
        self.head_dim = arch.head_dim
        self.qk_norm = arch.qk_norm
        query_width = arch.heads * arch.head_dim
        key_width = arch.kv_heads * arch.head_dim
        self.q_proj = Linear((query_width, arch.width), ("heads", "embed"), arch.qkv_bias)
        self.k_proj = Linear((key_width, arch.width), ("heads", "embed"), arch.qkv_bias)
        self.v_proj = Linear((key_width, arch.width), ("heads", "embed"), arch.qkv_bias)
        self.o_proj = Linear((arch.width, query_width), ("embed", "heads"), arch.out_bias)
        if arch.qk_norm:
            self.q_norm = RMSNorm(arch.head_dim, arch.norm_eps)
            self.k_norm = RMSNorm(arch.head_dim, arch.norm_eps)

    def __call__(
        self, x: Float[Array, "tokens width"], rotation: Rotation, attend: Attend, layout: Layout
    ) -> tuple[Float[Array, "tokens width"], LayerCache | None]:
        by_head = (len(x), -1, self.head_dim)
        queries = self.q_proj(x, layout).reshape(by_head)
        keys = self.k_proj(x, layout).reshape(by_head)
        values = self.v_proj(x, layout).reshape(by_head)
        if self.qk_norm:
            queries = self.q_norm(queries)
            keys = self.k_norm(keys)
        attended, cache = attend(rotate(queries, rotation), rotate(keys, rotation), values)
        return self.o_proj(attended.reshape(len(x), -1), layout), cache
