"""A mixture of experts that drops no token, with Qwen3's softmax routing and routing replay (arXiv 2510.11370)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Integer

from jaxrl.kernels.exchange import mix_experts
from jaxrl.kernels.grouped import grouped_matmul
from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.feed_forward import swiglu
from jaxrl.models.parts.weight import Matrix
from jaxrl.parallel.sharding import Layout, gathered, spec

# The experts that each token goes to in one layer.
Routes = Integer[Array, "tokens top_k"]


def route_type(experts: int) -> np.dtype:
    """The smallest type that holds an expert's number. Recorded routes are most of a batch's bytes."""
    return np.min_scalar_type(experts - 1)


def router_logits(
    x: Float[Array, "tokens width"], router: Float[Array, "experts width"], layout: Layout
) -> Float[Array, "tokens experts"]:
    router = layout.fetch(router, (None, "embed"))
    return layout.constrain(jnp.einsum("td,ed->te", x, router, preferred_element_type=jnp.float32), "tokens", None)


def top_experts(scores: Float[Array, "tokens experts"], top_k: int, layout: Layout) -> Routes:
    choose = layout.per_device(lambda x: lax.top_k(x, top_k)[1], spec("tokens", None), spec("tokens", None))
    return choose(lax.stop_gradient(scores))


def logits_of_routes(logits: Float[Array, "tokens experts"], routes: Routes) -> Float[Array, "tokens top_k"]:
    return (logits[:, None] * jax.nn.one_hot(routes, logits.shape[1])).sum(-1)


class Experts(nnx.Module):
    """All experts of a layer. Each token gets the sum of its experts' outputs, weighted by its gates."""

    def __init__(self, arch: Architecture) -> None:
        self.limit = arch.swiglu_limit
        self.gate_proj = Matrix((arch.experts, arch.mlp_width, arch.width), "experts", "mlp", "expert_embed")
        self.up_proj = Matrix((arch.experts, arch.mlp_width, arch.width), "experts", "mlp", "expert_embed")
        self.down_proj = Matrix((arch.experts, arch.width, arch.mlp_width), "experts", "expert_embed", "mlp")

    def __call__(
        self, x: Float[Array, "tokens width"], routes: Routes, gates: Float[Array, "tokens top_k"], layout: Layout
    ) -> Float[Array, "tokens width"]:
        def on_device(
            x: Array, routes: Array, gates: Array, gate_proj: Array, up_proj: Array, down_proj: Array
        ) -> Array:
            def run_experts(rows: Array, sizes: Array) -> Array:
                gate = grouped_matmul(rows, gate_proj, sizes, layout)
                up = grouped_matmul(rows, up_proj, sizes, layout)
                return grouped_matmul(swiglu(gate, up, self.limit), down_proj, sizes, layout)

            mixed = mix_experts(x, routes, gates, run_experts, len(gate_proj), differentiable=not layout.for_sampling)
            return lax.psum(mixed, "tensor")

        matrices = (self.gate_proj, self.up_proj, self.down_proj)
        by_token = spec("tokens", None)
        matrix_specs = [spec(*gathered(matrix.axes)) for matrix in matrices]
        run = layout.per_device(on_device, (by_token, by_token, by_token, *matrix_specs), by_token)
        return run(x, routes, gates, *(layout.fetch(matrix(), matrix.axes) for matrix in matrices))


class MixtureOfExperts(nnx.Module):
    """A softmax router and its experts."""

    def __init__(self, arch: Architecture) -> None:
        self.top_k = arch.top_k
        self.normalize_gates = arch.normalize_gates
        self.gate = Matrix((arch.experts, arch.width), None, "embed")
        self.experts = Experts(arch)

    def __call__(
        self, x: Float[Array, "tokens width"], routes: Routes | None, layout: Layout
    ) -> tuple[Float[Array, "tokens width"], Routes]:
        """Replays the given `routes`, or else takes the router's. The gates are always the router's."""
        logits = router_logits(x, self.gate(), layout)
        if routes is None:
            routes = top_experts(logits, self.top_k, layout)
        routes = routes.astype(jnp.int32)
        chosen = logits_of_routes(logits, routes)
        gates = jnp.exp(chosen - jax.nn.logsumexp(chosen if self.normalize_gates else logits, axis=1, keepdims=True))
        return self.experts(x, routes, gates, layout), routes
