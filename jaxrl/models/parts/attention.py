"""Grouped-query attention: full or windowed, over packed rows or over the sampler's pages."""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.kernels.attention import packed_attention
from jaxrl.kernels.paged.attention import PagedAttention, describe_pages
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache
from jaxrl.models.architecture import Architecture, MixerSpec
from jaxrl.models.parts.call import Inputs, LayerCall, Prepared
from jaxrl.models.parts.linear import Linear
from jaxrl.models.parts.norms import RMSNorm, model_norm, unit_rms
from jaxrl.models.parts.rotary import rotate
from jaxrl.models.parts.weight import param
from jaxrl.parallel.mesh import Dimension, Dimensions
from jaxrl.parallel.sharding import Layout


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    kv_heads: int
    head_dim: int
    scale: float | None = None  # of the scores. None for head_dim ** -0.5
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "projection"] | None = None  # what queries and keys are each normalised over
    value_norm: bool = False  # over each head, with no weight
    values_from_keys: bool = False  # there is no `v_proj`: values start as the output of `k_proj`
    sinks: bool = False  # each head has a learned score for a key with no value
    gated: bool = False  # `q_proj` also gives a gate for each channel of the output
    copies_kv_heads: bool = False  # lets `mesh.tensor` exceed `kv_heads`, for a family that has very few

    def build(self, arch: Architecture) -> "Attention":
        return Attention(arch, self)

    def dimensions(self) -> Dimensions:
        if not self.copies_kv_heads:
            return {"number of key-value heads": Dimension("heads", self.kv_heads)}
        return {
            "number of attention heads": Dimension("heads", self.heads),
            "width of the keys": Dimension("heads", self.kv_heads * self.head_dim),
        }

    def held_kv_heads(self, layout: Layout) -> int:
        """The key-value heads, with the copies that give every tensor shard its own."""
        return math.lcm(self.kv_heads, layout.shards("heads"))

    def describe_cache(self, size: CacheSize, layout: Layout) -> dict[str, CacheArray]:
        if self.keys_from is not None:
            return {}
        return describe_pages(
            size, self.held_kv_heads(layout), self.head_dim, layout, window=self.window, sinks=self.sinks
        )

    def prepare(self, inputs: Inputs, cache: LayerCache | None) -> Prepared:
        prepared = super().prepare(inputs, cache)
        if inputs.batch is None or cache is None:
            return prepared
        return prepared._replace(paged=PagedAttention(inputs.batch, cache, inputs.layout, window=self.window))

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def output_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_value_width(self) -> int:
        return 2 * self.kv_heads * self.head_dim


class Attention(nnx.Module):
    def __init__(self, arch: Architecture, spec: AttentionSpec) -> None:
        self.spec = spec
        self.norm_eps = arch.norm_eps
        key_width = spec.kv_heads * spec.head_dim

        def projection(width: int) -> Linear:
            return Linear((width, arch.width), ("heads", "embed"), spec.qkv_bias)

        def norm(width: int) -> RMSNorm | None:
            return model_norm(arch, spec.head_dim if spec.qk_norm == "head" else width) if spec.qk_norm else None

        self.q_proj = projection(spec.query_width * (2 if spec.gated else 1))
        self.q_norm = norm(spec.query_width)
        if spec.keys_from is None:
            self.k_proj = projection(key_width)
            self.k_norm = norm(key_width)
            if not spec.values_from_keys:
                self.v_proj = projection(key_width)
        if spec.sinks:
            self.sinks = param((spec.heads,), "heads", precise=True, decayed=False)
        self.o_proj = Linear((arch.width, spec.output_width), ("embed", "heads"), spec.out_bias)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        spec = self.spec
        queries = self.q_proj(x, call.layout).reshape(len(x), spec.heads, -1)
        gates = None
        if spec.gated:
            queries, gates = jnp.split(queries, 2, axis=2)
        queries = self._normalise_and_rotate(queries, self.q_norm, call)
        attend = self._attend_packed if call.inputs.batch is None else self._attend_cached
        attended = attend(x, queries, self.sinks.get_value() if spec.sinks else None, call)
        if gates is not None:
            attended *= jax.nn.sigmoid(gates)
        return self.o_proj(attended.reshape(len(x), -1), call.layout)

    def _attend_packed(
        self,
        x: Float[Array, "tokens width"],
        queries: Float[Array, "tokens heads dim"],
        sinks: Float[Array, " heads"] | None,
        call: LayerCall,
    ) -> Float[Array, "tokens heads dim"]:
        spec = self.spec
        inputs = call.inputs
        assert inputs.visible_until is not None
        if call.borrowed is None:
            keys, values = self._keys_and_values(x, call)
        else:
            keys = call.borrowed["keys"]
            values = call.borrowed["values"]
        if spec.lends_keys:
            call.lent = {"keys": keys, "values": values}
        return packed_attention(
            queries,
            keys,
            values,
            inputs.visible_until,
            call.layout,
            scale=spec.scale,
            window=spec.window,
            positions=inputs.positions,
            sinks=sinks,
        )

    def _attend_cached(
        self,
        x: Float[Array, "tokens width"],
        queries: Float[Array, "tokens heads dim"],
        sinks: Float[Array, " heads"] | None,
        call: LayerCall,
    ) -> Float[Array, "tokens heads dim"]:
        spec = self.spec
        paged = call.prepared.paged
        assert paged is not None
        if call.borrowed is not None:
            return paged.read(queries, call.borrowed, spec.held_kv_heads(call.layout), scale=spec.scale, sinks=sinks)
        keys, values = self._keys_and_values(x, call)
        attended, call.cache = paged(queries, keys, values, call.cache, scale=spec.scale, sinks=sinks)
        return attended

    def _keys_and_values(
        self, x: Float[Array, "tokens width"], call: LayerCall
    ) -> tuple[Float[Array, "tokens kv_heads dim"], Float[Array, "tokens kv_heads dim"]]:
        spec = self.spec
        layout = call.layout
        copies = spec.held_kv_heads(layout) // spec.kv_heads

        def by_head(projected: Float[Array, "tokens key_width"]) -> Float[Array, "tokens kv_heads dim"]:
            if copies > 1:  # A head is split over tensor shards, and each needs all of it.
                projected = layout.constrain(projected, "tokens", None)
            return projected.reshape(len(x), spec.kv_heads, spec.head_dim)

        keys = by_head(self.k_proj(x, layout))
        values = keys if spec.values_from_keys else by_head(self.v_proj(x, layout))
        keys = self._normalise_and_rotate(keys, self.k_norm, call)
        if spec.value_norm:
            values = unit_rms(values, self.norm_eps).astype(values.dtype)
        if copies > 1:
            return jnp.repeat(keys, copies, axis=1), jnp.repeat(values, copies, axis=1)
        return keys, values

    def _normalise_and_rotate(
        self, x: Float[Array, "tokens heads dim"], norm: RMSNorm | None, call: LayerCall
    ) -> Float[Array, "tokens heads dim"]:
        if norm is not None:
            x = norm(x) if self.spec.qk_norm == "head" else norm(x.reshape(len(x), -1)).reshape(x.shape)
        return x if call.prepared.rotation is None else rotate(x, call.prepared.rotation)
