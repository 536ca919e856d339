"""Phi-3, Phi-3.5-mini and Phi-4: Llama's layers, stored with their projections fused."""

from jaxrl.models.architecture import LayerSpec
from jaxrl.models.checkpoints.fused import Fused
from jaxrl.models.family import Family
from jaxrl.models.hf_config import HFConfig, read_attention, read_mlp


class Phi3(Family):
    model_types = ("phi3",)
    partial_rotary = True  # Phi-4-mini rotates three quarters of each head
    sglang_follows_windows = False
    fused = (
        Fused("qkv_proj.weight", ("q_proj.weight", "k_proj.weight", "v_proj.weight")),
        Fused("gate_up_proj.weight", ("gate_proj.weight", "up_proj.weight")),
    )

    @classmethod
    def read_layer(cls, hf: HFConfig, number: int) -> LayerSpec:
        # Without copies, Phi-4's 10 key-value heads would hold `mesh.tensor` to 2.
        attention = read_attention(hf, number, window=hf.sliding_window, copies_kv_heads=True)
        return LayerSpec(attention, read_mlp(hf))
