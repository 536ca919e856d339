"""DeepSeek-V4's mixture of experts: routing by biased score or by a table of tokens, and one shared expert."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.models.families.deepseek_v4.architecture import V4Architecture
from jaxrl.models.family import LayerNumber
from jaxrl.models.parts.feed_forward import MLP
from jaxrl.models.parts.moe import Experts, Routes, logits_of_routes, router_logits, top_experts
from jaxrl.models.parts.weight import param
from jaxrl.parallel.sharding import Layout


class Router(nnx.Module):
    """Chooses experts by score, or in a hash layer from `tid2eid`, which lists each token id's experts."""

    def __init__(self, arch: V4Architecture) -> None:
        self.arch = arch
        self.weight = param((arch.experts, arch.width), None, "embed")
        by_table = tuple(layer for layer, is_hashed in enumerate(arch.hashed) if is_hashed)
        by_score = tuple(layer for layer, is_hashed in enumerate(arch.hashed) if not is_hashed)
        if by_table:
            self.tid2eid = param((arch.vocab, arch.top_k), None, None, integer=True, trained=False, layers=by_table)
        if by_score:
            self.bias = param((arch.experts,), None, precise=True, trained=False, layers=by_score)

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        tokens: Int[Array, " tokens"],
        layer: LayerNumber,
        routes: Routes | None,
        layout: Layout,
    ) -> tuple[Routes, Float[Array, "tokens top_k"]]:
        """Returns routes and their gates. Given `routes` replace the choice by score."""
        arch = self.arch
        logits = router_logits(x, self.weight.get_value(), layout)
        if routes is None and not all(arch.hashed):
            routes = top_experts(_score(logits) + self.bias.get_value(), arch.top_k, layout)
        if routes is None or any(arch.hashed):
            # The table wins over a record: it cannot disagree with a sampler, and SGLang records nothing for it.
            listed = layout.constrain(self.tid2eid.get_value()[tokens], "tokens", None)
            routes = listed if routes is None else jnp.where(jnp.asarray(arch.hashed)[layer], listed, routes)
        routes = routes.astype(jnp.int32)
        scores = _score(logits_of_routes(logits, routes))
        return routes, arch.gate_sum * scores / scores.sum(1, keepdims=True)


def _score(logits: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
    # Where softplus underflows, the root's gradient would be infinite.
    return jnp.sqrt(jnp.maximum(jax.nn.softplus(logits), 1e-30))


class MixtureOfExperts(nnx.Module):
    def __init__(self, arch: V4Architecture) -> None:
        self.gate = Router(arch)
        self.experts = Experts(arch)
        self.shared_experts = MLP(arch)

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        tokens: Int[Array, " tokens"],
        layer: LayerNumber,
        routes: Routes | None,
        layout: Layout,
    ) -> tuple[Float[Array, "tokens width"], Routes]:
        routes, gates = self.gate(x, tokens, layer, routes, layout)
        return self.experts(x, routes, gates, layout) + self.shared_experts(x, layout), routes
