"""DeepSeek-V4's router, which chooses by biased score or from a table of tokens."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.call import LayerCall, Routes
from jaxrl.models.parts.routing import Gates, Routing, of_routes, router_logits, top_experts
from jaxrl.models.parts.weight import param


@dataclass(frozen=True, kw_only=True)
class V4Routing(Routing):
    by_table: bool
    hashed: tuple[bool, ...]  # `by_table` of each layer, since one module runs them all
    gate_sum: float  # of a token's routed experts

    def build(self, arch: Architecture) -> "Router":
        return Router(arch, self)

    @property
    def is_recorded(self) -> bool:
        return not self.by_table


class Router(nnx.Module):
    """Chooses experts by score, or in a hash layer from `tid2eid`, which lists each token id's experts."""

    def __init__(self, arch: Architecture, routing: V4Routing) -> None:
        self.hashed = routing.hashed
        self.gate_sum = routing.gate_sum
        self.top_k = arch.top_k
        self.weight = param((arch.experts, arch.width), None, "embed")
        by_table = tuple(layer for layer, is_hashed in enumerate(self.hashed) if is_hashed)
        by_score = tuple(layer for layer, is_hashed in enumerate(self.hashed) if not is_hashed)
        if by_table:
            self.tid2eid = param((arch.vocab, arch.top_k), None, None, integer=True, trained=False, layers=by_table)
        if by_score:
            self.bias = param((arch.experts,), None, precise=True, trained=False, layers=by_score)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> tuple[Routes, Gates]:
        layout = call.layout
        logits = router_logits(x, self.weight.get_value(), layout)
        routes = call.replayed
        if routes is None and not all(self.hashed):
            routes = top_experts(_score(logits) + self.bias.get_value(), self.top_k, layout)
        if routes is None or any(self.hashed):
            # The table wins over a record: it cannot disagree with a sampler, and SGLang records nothing for it.
            listed = layout.constrain(self.tid2eid.get_value()[call.inputs.tokens], "tokens", None)
            routes = listed if routes is None else jnp.where(jnp.asarray(self.hashed)[call.number], listed, routes)
        routes = routes.astype(jnp.int32)
        scores = _score(of_routes(logits, routes))
        return routes, self.gate_sum * scores / scores.sum(1, keepdims=True)


def _score(logits: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
    # Where softplus underflows, the root's gradient would be infinite.
    return jnp.sqrt(jnp.maximum(jax.nn.softplus(logits), 1e-30))
