"""A mixture of experts that drops no token."""

from dataclasses import dataclass

import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxrl.kernels.exchange import mix_experts
from jaxrl.kernels.grouped import grouped_matmul
from jaxrl.models.architecture import Architecture, FeedForwardSpec
from jaxrl.models.parts.call import LayerCall, Part, Routes
from jaxrl.models.parts.feed_forward import Activation, MLPSpec
from jaxrl.models.parts.routing import Gates, Routing
from jaxrl.models.parts.weight import param
from jaxrl.parallel.mesh import Dimension, Dimensions
from jaxrl.parallel.sharding import Layout, gathered, spec

# All experts' matrices for one projection, and their biases if they have any.
_Projection = tuple[Float[Array, "experts _ _"], Float[Array, "experts _"] | None]


def route_type(experts: int) -> np.dtype:
    """The smallest type that holds an expert's number. Recorded routes are most of a batch's bytes."""
    return np.min_scalar_type(experts - 1)


@dataclass(frozen=True, kw_only=True)
class MoESpec(FeedForwardSpec):
    routing: Routing
    activation: Activation
    bias: bool = False  # in the routed experts
    shared: MLPSpec | None = None  # the shared experts, as one MLP

    def build(self, arch: Architecture) -> Part:
        return MixtureOfExperts(arch, self)

    def dimensions(self) -> Dimensions:
        shared = {"width of the shared experts": Dimension("mlp", self.shared.width)} if self.shared else {}
        return {**super().dimensions(), **shared}

    @property
    def shared_width(self) -> int:
        return self.shared.width if self.shared else 0

    @property
    def records_routes(self) -> bool:
        return self.routing.is_recorded


class ExpertProjection(nnx.Module):
    """One projection of all experts. `shape` and `axes` are those of one expert's matrix."""

    def __init__(self, experts: int, shape: tuple[int, int], axes: tuple[str, str], bias: bool) -> None:
        self.axes = ("experts", *axes)
        self.has_bias = bias
        self.weight = param((experts, *shape), *self.axes)
        if bias:
            self.bias = param((experts, shape[0]), *gathered(self.axes)[:2], decayed=False)

    def fetch(self, layout: Layout) -> _Projection:
        bias = self.bias.get_value().astype(layout.dtype) if self.has_bias else None
        return layout.fetch(self.weight.get_value(), self.axes), bias

    def partitions(self) -> tuple[object, object]:
        """How what `fetch` returns is split over the devices."""
        axes = gathered(self.axes)
        return spec(*axes), spec(*axes[:2]) if self.has_bias else None


class Experts(nnx.Module):
    """All routed experts of a layer. Each token gets the sum of its experts' outputs, weighted by its gates."""

    def __init__(self, arch: Architecture, moe: MoESpec) -> None:
        self.activation = moe.activation
        self.gate_proj = ExpertProjection(moe.experts, (moe.width, arch.width), ("mlp", "expert_embed"), moe.bias)
        self.up_proj = ExpertProjection(moe.experts, (moe.width, arch.width), ("mlp", "expert_embed"), moe.bias)
        self.down_proj = ExpertProjection(moe.experts, (arch.width, moe.width), ("expert_embed", "mlp"), moe.bias)

    def __call__(
        self, x: Float[Array, "tokens width"], routes: Routes, gates: Gates, call: LayerCall
    ) -> Float[Array, "tokens width"]:
        layout = call.layout
        call.routes = routes

        def on_device(
            x: Array, routes: Array, gates: Array, gate: _Projection, up: _Projection, down: _Projection
        ) -> Array:
            down_matrices, down_bias = down
            if down_bias is not None:
                down_bias /= lax.axis_size("tensor")  # since every tensor shard adds it

            def run_experts(rows: Array, sizes: Array) -> Array:
                inner = [grouped_matmul(rows, matrices, sizes, layout, bias) for matrices, bias in (gate, up)]
                return grouped_matmul(self.activation(*inner), down_matrices, sizes, layout, down_bias)

            own_experts = len(down_matrices)
            mixed = mix_experts(x, routes, gates, run_experts, own_experts, differentiable=not layout.for_sampling)
            return lax.psum(mixed, "tensor")

        projections = (self.gate_proj, self.up_proj, self.down_proj)
        by_token = spec("tokens", None)
        partitions = (by_token, by_token, by_token, *(projection.partitions() for projection in projections))
        run = layout.per_device(on_device, partitions, by_token)
        return run(x, routes, gates, *(projection.fetch(layout) for projection in projections))


class MixtureOfExperts(nnx.Module):
    """A router, its experts, and any shared experts."""

    def __init__(self, arch: Architecture, moe: MoESpec) -> None:
        self.has_shared = moe.shared is not None
        self.gate = moe.routing.build(arch)
        self.experts = Experts(arch, moe)
        if moe.shared:
            self.shared_experts = moe.shared.build(arch)

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        routes, gates = self.gate(x, call)
        output = self.experts(x, routes, gates, call)
        return output + self.shared_experts(x, call) if self.has_shared else output
