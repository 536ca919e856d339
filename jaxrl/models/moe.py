"""Dropless experts, and Qwen3's softmax routing with routing replay (arXiv 2510.11370)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxrl.kernels.exchange import mix_experts
from jaxrl.kernels.grouped import grouped_matmul
from jaxrl.models.architecture import Architecture
from jaxrl.models.layers import Matrix, swiglu
from jaxrl.parallel.sharding import Layout, gathered, spec


def route_type(experts: int) -> np.dtype:
    """Recorded routes are most of a batch's bytes, so they get the smallest type that holds them."""
    return np.min_scalar_type(experts - 1)


def router_logits(x: jax.Array, router: jax.Array, layout: Layout) -> jax.Array:
    router = layout.fetch(router, (None, "embed"))
    return layout.constrain(jnp.einsum("td,ed->te", x, router, preferred_element_type=jnp.float32), "tokens", None)


def top_experts(scores: jax.Array, top_k: int, layout: Layout) -> jax.Array:
    choose = layout.per_device(lambda x: lax.top_k(x, top_k)[1], spec("tokens", None), spec("tokens", None))
    return choose(lax.stop_gradient(scores))


def at_routes(logits: jax.Array, routes: jax.Array) -> jax.Array:
    return (logits[:, None] * jax.nn.one_hot(routes, logits.shape[1])).sum(-1)


class Experts(nnx.Module):
    def __init__(self, arch: Architecture) -> None:
        self.limit = arch.swiglu_limit
        self.gate_proj = Matrix((arch.experts, arch.mlp_width, arch.width), "experts", "mlp", "expert_embed")
        self.up_proj = Matrix((arch.experts, arch.mlp_width, arch.width), "experts", "mlp", "expert_embed")
        self.down_proj = Matrix((arch.experts, arch.width, arch.mlp_width), "experts", "expert_embed", "mlp")

    def __call__(self, x: jax.Array, routes: jax.Array, gates: jax.Array, layout: Layout) -> jax.Array:
        matrices = (self.gate_proj, self.up_proj, self.down_proj)

        def local(
            x: jax.Array, routes: jax.Array, gates: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array
        ) -> jax.Array:
            def experts(rows: jax.Array, sizes: jax.Array) -> jax.Array:
                gated, lifted = (grouped_matmul(rows, matrix, sizes, layout) for matrix in (gate, up))
                return grouped_matmul(swiglu(gated, lifted, self.limit), down, sizes, layout)

            mixed = mix_experts(x, routes, gates, experts, len(gate), differentiable=not layout.decoding)
            return lax.psum(mixed, "tensor")

        tokens = spec("tokens", None)
        run = layout.per_device(local, (tokens, tokens, tokens, *(spec(*gathered(m.axes)) for m in matrices)), tokens)
        return run(x, routes, gates, *(layout.fetch(m(), m.axes) for m in matrices))


class MixtureOfExperts(nnx.Module):
    def __init__(self, arch: Architecture) -> None:
        self.top_k, self.normalize_gates = arch.top_k, arch.normalize_gates
        self.gate = Matrix((arch.experts, arch.width), None, "embed")
        self.experts = Experts(arch)

    def __call__(self, x: jax.Array, routes: jax.Array | None, layout: Layout) -> tuple[jax.Array, jax.Array]:
        """Uses the given `routes` [tokens, top_k], or else the router's. The gates are always the router's."""
        logits = router_logits(x, self.gate(), layout)
        routes = (top_experts(logits, self.top_k, layout) if routes is None else routes).astype(jnp.int32)
        chosen = at_routes(logits, routes)
        gates = jnp.exp(chosen - jax.nn.logsumexp(chosen if self.normalize_gates else logits, axis=1, keepdims=True))
        return self.experts(x, routes, gates, layout), routes
