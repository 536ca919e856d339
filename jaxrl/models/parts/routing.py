"""Routers, which choose each token's experts and weigh them.

With routing replay (arXiv 2510.11370), the sampler's choice replaces the router's. The gates are always the router's.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.call import LayerCall, Routes
from jaxrl.models.parts.weight import param
from jaxrl.parallel.sharding import Layout, spec

# The weight of each of a token's experts.
Gates = Float[Array, "tokens top_k"]


@runtime_checkable
class Router(Protocol):
    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> tuple[Routes, Gates]: ...


@dataclass(frozen=True, kw_only=True)
class Routing(ABC):
    """The spec of a router."""

    @abstractmethod
    def build(self, arch: Architecture) -> Router: ...

    @property
    def is_recorded(self) -> bool:
        """Whether a server records its choices."""
        return True


def router_logits(
    x: Float[Array, "tokens width"], router: Float[Array, "experts width"], layout: Layout, *, precise: bool = False
) -> Float[Array, "tokens experts"]:
    """The result is float32. With `precise`, so is the product."""
    router = layout.fetch(router, (None, "embed"), jnp.float32 if precise else None)
    precision = lax.Precision.HIGHEST if precise else None
    logits = jnp.einsum("td,ed->te", x, router, precision=precision, preferred_element_type=jnp.float32)
    return layout.constrain(logits, "tokens", None)


def top_experts(scores: Float[Array, "tokens experts"], top_k: int, layout: Layout) -> Routes:
    choose = layout.per_device(lambda x: lax.top_k(x, top_k)[1], spec("tokens", None), spec("tokens", None))
    return choose(lax.stop_gradient(scores))


def of_routes(values: Float[Array, "#tokens experts"], routes: Routes) -> Float[Array, "tokens top_k"]:
    """Each token's values for its own experts."""
    return (values[:, None] * jax.nn.one_hot(routes, values.shape[1])).sum(-1)


def route_by_softmax(
    logits: Float[Array, "tokens experts"], top_k: int, call: LayerCall, *, normalize: bool
) -> tuple[Routes, Gates]:
    """The gates are a softmax over all experts or, with `normalize`, over the chosen ones."""
    routes = top_experts(logits, top_k, call.layout) if call.replayed is None else call.replayed.astype(jnp.int32)
    chosen = of_routes(logits, routes)
    return routes, jnp.exp(chosen - jax.nn.logsumexp(chosen if normalize else logits, axis=1, keepdims=True))


@dataclass(frozen=True, kw_only=True)
class SoftmaxRouting(Routing):
    normalize: bool = True  # whether a token's gates sum to 1
    bias: bool = False

    def build(self, arch: Architecture) -> "SoftmaxRouter":
        return SoftmaxRouter(arch, self)


class SoftmaxRouter(nnx.Module):
    def __init__(self, arch: Architecture, routing: SoftmaxRouting) -> None:
        self.routing = routing
        self.top_k = arch.top_k
        self.weight = param((arch.experts, arch.width), None, "embed")
        if routing.bias:
            self.bias = param((arch.experts,), None, precise=True, decayed=False)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> tuple[Routes, Gates]:
        logits = router_logits(x, self.weight.get_value(), call.layout)
        if self.routing.bias:
            logits += self.bias.get_value()
        return route_by_softmax(logits, self.top_k, call, normalize=self.routing.normalize)


@dataclass(frozen=True, kw_only=True)
class GroupedSigmoidRouting(Routing):
    """DeepSeek-V3's (arXiv 2412.19437). A token's experts come from its best few groups of experts."""

    groups: int
    top_groups: int
    normalize: bool  # whether a token's gates sum to 1, before `scale`
    scale: float

    def build(self, arch: Architecture) -> "GroupedSigmoidRouter":
        return GroupedSigmoidRouter(arch, self)


class GroupedSigmoidRouter(nnx.Module):
    def __init__(self, arch: Architecture, routing: GroupedSigmoidRouting) -> None:
        self.routing = routing
        self.top_k = arch.top_k
        self.weight = param((arch.experts, arch.width), None, "embed", precise=True)
        # It balanced the load in pretraining. It sways only the choice, so it has no gradient.
        self.e_score_correction_bias = param((arch.experts,), None, precise=True, trained=False)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> tuple[Routes, Gates]:
        scores = jax.nn.sigmoid(router_logits(x, self.weight.get_value(), call.layout, precise=True))
        if call.replayed is None:
            choose = call.layout.per_device(self._choose, spec("tokens", None), spec("tokens", None))
            routes = choose(lax.stop_gradient(scores + self.e_score_correction_bias.get_value()))
        else:
            routes = call.replayed.astype(jnp.int32)
        gates = of_routes(scores, routes)
        if self.routing.normalize:
            gates /= gates.sum(1, keepdims=True) + 1e-20
        return routes, gates * self.routing.scale

    def _choose(self, scores: Float[Array, "tokens experts"]) -> Routes:
        """A group's score is the sum of its best two experts'."""
        groups = self.routing.groups
        if self.routing.top_groups < groups:
            by_group = scores.reshape(len(scores), groups, -1)
            _, best_groups = lax.top_k(lax.top_k(by_group, 2)[0].sum(-1), self.routing.top_groups)
            allowed = (best_groups[..., None] == jnp.arange(groups)).any(1)
            scores = jnp.where(allowed[..., None], by_group, -jnp.inf).reshape(scores.shape)
        return lax.top_k(scores, self.top_k)[1]
