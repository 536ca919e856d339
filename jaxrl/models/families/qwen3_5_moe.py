"""Qwen3.5 with a mixture of experts in every layer, and one shared expert behind a gate."""

from dataclasses import dataclass

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxrl.models.architecture import Architecture
from jaxrl.models.checkpoints.fused import STACKED_EXPERTS
from jaxrl.models.families.qwen3_5 import Qwen35
from jaxrl.models.hf_config import HFConfig, read_activation
from jaxrl.models.parts.call import LayerCall
from jaxrl.models.parts.feed_forward import MLPSpec
from jaxrl.models.parts.moe import Experts, MoESpec
from jaxrl.models.parts.routing import SoftmaxRouting, router_logits
from jaxrl.models.parts.weight import Matrix


class GatedMixture(nnx.Module):
    def __init__(self, arch: Architecture, moe: MoESpec) -> None:
        assert moe.shared
        self.gate = moe.routing.build(arch)
        self.experts = Experts(arch, moe)
        self.shared_expert = moe.shared.build(arch)
        self.shared_expert_gate = Matrix((1, arch.width), None, "embed")

    def __call__(self, x: Float[Array, "tokens width"], call: LayerCall) -> Float[Array, "tokens width"]:
        routes, gates = self.gate(x, call)
        shared_gate = jax.nn.sigmoid(router_logits(x, self.shared_expert_gate(), call.layout))
        return self.experts(x, routes, gates, call) + shared_gate.astype(x.dtype) * self.shared_expert(x, call)


@dataclass(frozen=True, kw_only=True)
class GatedMixtureSpec(MoESpec):
    def build(self, arch: Architecture) -> GatedMixture:
        return GatedMixture(arch, self)


class Qwen35Moe(Qwen35):
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    fused = (*Qwen35.fused, *STACKED_EXPERTS)

    @classmethod
    def unsupported_features(cls, hf: HFConfig) -> dict[str, bool]:
        return super().unsupported_features(hf) | {
            "dense layers among its expert layers (mlp_only_layers)": bool(getattr(hf, "mlp_only_layers", None)),
            "gates that are not normalised (norm_topk_prob)": not getattr(hf, "norm_topk_prob", True),
            "no shared expert (shared_expert_intermediate_size)": not hf.shared_expert_intermediate_size,
        }

    @classmethod
    def read_feed_forward(cls, hf: HFConfig) -> GatedMixtureSpec:
        activation = read_activation(hf)
        return GatedMixtureSpec(
            width=hf.moe_intermediate_size,
            experts=hf.num_experts,
            top_k=hf.num_experts_per_tok,
            routing=SoftmaxRouting(),
            activation=activation,
            shared=MLPSpec(width=hf.shared_expert_intermediate_size, activation=activation),
        )
