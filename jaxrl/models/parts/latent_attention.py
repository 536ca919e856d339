"""Multi-head latent attention (arXiv 2405.04434): all heads' keys and values are expanded from one short vector.

Training expands them, which takes the least arithmetic. The sampler keeps only the latent: it folds the keys' expansion
into the queries, and applies the values' after attention.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.kernels.attention import packed_attention
from jaxrl.kernels.paged.attention import PagedAttention, describe_latent_pages
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache
from jaxrl.models.architecture import Architecture, MixerSpec
from jaxrl.models.parts.call import Inputs, LayerCall, Prepared
from jaxrl.models.parts.linear import Linear
from jaxrl.models.parts.norms import RMSNorm
from jaxrl.models.parts.rotary import rotate, rotate_adjacent
from jaxrl.parallel.mesh import Dimension, Dimensions
from jaxrl.parallel.sharding import Layout

_LATENT_NORM_EPS = 1e-6  # in transformers, whatever `rms_norm_eps` is


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(MixerSpec):
    query_rank: int | None  # None if queries come straight from the input
    latent_rank: int
    plain_dim: int  # the channels of a query or key that do not turn
    rotary_dim: int  # those that do. A key's are the same in all heads
    value_dim: int
    scale: float  # of the scores
    bias: bool = False  # in the projections from and to the residual, but for `q_proj`

    def build(self, arch: Architecture) -> "LatentAttention":
        return LatentAttention(arch, self)

    def dimensions(self) -> Dimensions:
        return {
            "number of attention heads": Dimension("heads", self.heads),
            "rank of the keys and values": Dimension("embed", self.latent_rank),
            **({"query rank": Dimension("embed", self.query_rank)} if self.query_rank else {}),
        }

    def describe_cache(self, size: CacheSize, layout: Layout) -> dict[str, CacheArray]:
        return describe_latent_pages(size, self.latent_rank + self.rotary_dim, layout)

    def prepare(self, inputs: Inputs, cache: LayerCache | None) -> Prepared:
        prepared = super().prepare(inputs, cache)
        if inputs.batch is None or cache is None:
            return prepared
        return prepared._replace(paged=PagedAttention(inputs.batch, cache, inputs.layout))

    @property
    def query_width(self) -> int:
        return self.heads * (self.plain_dim + self.rotary_dim)

    @property
    def output_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def key_value_width(self) -> int:
        return self.query_width + self.output_width


class LatentAttention(nnx.Module):
    def __init__(self, arch: Architecture, spec: LatentAttentionSpec) -> None:
        self.spec = spec
        if spec.query_rank:
            self.q_a_proj = Linear((spec.query_rank, arch.width), (None, "embed"), spec.bias)
            self.q_a_layernorm = RMSNorm(spec.query_rank, _LATENT_NORM_EPS)
            self.q_b_proj = Linear((spec.query_width, spec.query_rank), ("heads", "embed"))
        else:
            self.q_proj = Linear((spec.query_width, arch.width), ("heads", "embed"))
        self.kv_a_proj_with_mqa = Linear((spec.latent_rank + spec.rotary_dim, arch.width), (None, "embed"), spec.bias)
        self.kv_a_layernorm = RMSNorm(spec.latent_rank, _LATENT_NORM_EPS)
        expanded_width = spec.heads * (spec.plain_dim + spec.value_dim)
        self.kv_b_proj = Linear((expanded_width, spec.latent_rank), ("heads", "embed"))
        self.o_proj = Linear((arch.width, spec.output_width), ("embed", "heads"), spec.bias)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        spec = self.spec
        layout = call.layout
        if spec.query_rank:
            queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x, layout)), layout)
        else:
            queries = self.q_proj(x, layout)
        plain_queries, rotary_queries = jnp.split(queries.reshape(len(x), spec.heads, -1), [spec.plain_dim], axis=2)
        latent, rotary_key = jnp.split(self.kv_a_proj_with_mqa(x, layout), [spec.latent_rank], axis=1)

        rotation = call.prepared.rotation
        assert spec.rope and rotation
        turn = rotate_adjacent if spec.rope.adjacent_pairs else rotate
        rotary_queries = turn(rotary_queries, rotation)
        rotary_key = turn(rotary_key[:, None], rotation)

        attend = self._attend_packed if call.inputs.batch is None else self._attend_cached
        attended = attend(plain_queries, rotary_queries, self.kv_a_layernorm(latent), rotary_key, call)
        return self.o_proj(attended.reshape(len(x), -1), layout)

    def _attend_packed(
        self,
        plain_queries: Float[Array, "tokens heads plain_dim"],
        rotary_queries: Float[Array, "tokens heads rotary_dim"],
        latent: Float[Array, "tokens rank"],
        rotary_key: Float[Array, "tokens 1 rotary_dim"],
        call: LayerCall,
    ) -> Float[Array, "tokens heads value_dim"]:
        spec = self.spec
        assert call.inputs.visible_until is not None
        expanded = self.kv_b_proj(latent, call.layout).reshape(len(latent), spec.heads, -1)
        plain_keys, values = jnp.split(expanded, [spec.plain_dim], axis=2)
        queries = jnp.concatenate([plain_queries, rotary_queries], axis=2)
        keys = jnp.concatenate([plain_keys, jnp.broadcast_to(rotary_key, rotary_queries.shape)], axis=2)
        return packed_attention(queries, keys, values, call.inputs.visible_until, call.layout, scale=spec.scale)

    def _attend_cached(
        self,
        plain_queries: Float[Array, "tokens heads plain_dim"],
        rotary_queries: Float[Array, "tokens heads rotary_dim"],
        latent: Float[Array, "tokens rank"],
        rotary_key: Float[Array, "tokens 1 rotary_dim"],
        call: LayerCall,
    ) -> Float[Array, "tokens heads value_dim"]:
        spec = self.spec
        assert call.prepared.paged is not None
        expansion = self.kv_b_proj.matrix(call.layout).reshape(spec.heads, -1, spec.latent_rank)
        to_keys, to_values = jnp.split(expansion, [spec.plain_dim], axis=1)
        queries = jnp.concatenate([jnp.einsum("thd,hdr->thr", plain_queries, to_keys), rotary_queries], axis=2)
        latents = jnp.concatenate([latent, rotary_key[:, 0]], axis=1)
        attended, call.cache = call.prepared.paged.latent(
            queries, latents, call.cache, value_dim=spec.latent_rank, scale=spec.scale
        )
        return jnp.einsum("thr,hdr->thd", attended, to_values)
