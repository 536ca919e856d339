"""What DeepSeek-V4 declares as a family: its config, its checkpoints, and how its layers run."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from jaxtyping import Array, Int

from jaxrl.kernels import sparse
from jaxrl.kernels.attention import ALIGNMENT
from jaxrl.kernels.paged.types import CacheArray, CacheSize, LayerCache, PagedBatch
from jaxrl.models.checkpoints.quantisation import read_fp8_block
from jaxrl.models.checkpoints.tensors import Tensor
from jaxrl.models.families.deepseek_v4.architecture import CSA, HCA, Compression, V4Architecture
from jaxrl.models.families.deepseek_v4.block import Block, V4EmbeddingAndHead
from jaxrl.models.families.deepseek_v4.cache import CachedHistory, describe_layer
from jaxrl.models.families.deepseek_v4.history import PackedHistory
from jaxrl.models.families.deepseek_v4.names import native_name, native_tensors
from jaxrl.models.family import Family, LayerNumber, LayerOutput, Residual, RunLayer
from jaxrl.models.parts.moe import Routes
from jaxrl.models.parts.rotary import Rope, read_rope
from jaxrl.models.parts.weight import Weight

if TYPE_CHECKING:
    import transformers


class DeepseekV4(Family[Block]):
    """DeepSeek-V4, without its multi-token block."""

    chat_template = Path(__file__).with_name("chat_template.jinja")  # the published tokenizer has none
    export_config: ClassVar[Mapping[str, object]] = {"num_nextn_predict_layers": 0}
    exports_precise_weights_in_float32 = True  # as DeepSeek's own files keep the sinks, biases and stream gates

    arch: V4Architecture
    attention_kernel = sparse.NAME
    # Windows and blocks reach back by distance in the row, so a response must follow its own prompt.
    shares_prompts = False

    @classmethod
    def unsupported_features(cls, hf: "transformers.PreTrainedConfig") -> dict[str, bool]:
        ratios = [hf.compress_rates.get(kind, 0) for kind in (CSA, HCA)]
        ratios_divide = all(ratio >= 1 and ALIGNMENT % ratio == 0 for ratio in ratios)
        groups_divide = hf.o_groups >= 1 and hf.num_attention_heads % hf.o_groups == 0
        gains = [_read_rope(hf, label).gain for label in ("main", "compress")]
        return {
            f"the activation {hf.hidden_act!r}": hf.hidden_act != "silu",
            f"the router score {hf.scoring_func!r}": hf.scoring_func != "sqrtsoftplus",
            "gates that are not normalised": not hf.norm_topk_prob,
            f"{hf.n_shared_experts} shared experts": hf.n_shared_experts != 1,
            f"{hf.num_key_value_heads} key-value heads": hf.num_key_value_heads != 1,
            "biases in its projections": hf.attention_bias or hf.mlp_bias,
            "a tied head": hf.tie_word_embeddings,
            "a gain on its rotary embedding": gains != [1.0, 1.0],
            "index heads narrower than the rotary embedding": hf.index_head_dim < hf.qk_rope_head_dim,
            "output groups that do not divide its heads": not groups_divide,
            "an empty window or top-k": min(hf.sliding_window, hf.index_topk) < 1,
            f"compression ratios {ratios}, which must divide {ALIGNMENT}": not ratios_divide,
        }

    @classmethod
    def read_architecture(cls, hf: "transformers.PreTrainedConfig") -> V4Architecture:
        return V4Architecture(
            family=hf.model_type,
            vocab=hf.vocab_size,
            width=hf.hidden_size,
            layers=hf.num_hidden_layers,
            heads=hf.num_attention_heads,
            kv_heads=hf.num_key_value_heads,
            head_dim=hf.head_dim,
            mlp_width=hf.moe_intermediate_size,
            norm_eps=hf.rms_norm_eps,
            tied=hf.tie_word_embeddings,
            rope_frequencies=_read_rope(hf, "main").frequencies,
            max_positions=hf.max_position_embeddings,
            experts=hf.n_routed_experts,
            top_k=hf.num_experts_per_tok,
            normalize_gates=True,
            swiglu_limit=hf.swiglu_limit,
            kinds=tuple(hf.layer_types),
            hashed=tuple(kind == "hash_moe" for kind in hf.mlp_layer_types),
            window=hf.sliding_window,
            query_rank=hf.q_lora_rank,
            groups=hf.o_groups,
            group_rank=hf.o_lora_rank,
            csa=Compression("csa", CSA, hf.compress_rates[CSA], hf.head_dim, blocks=2),
            hca=Compression("hca", HCA, hf.compress_rates[HCA], hf.head_dim, blocks=1),
            index=Compression("indexer", CSA, hf.compress_rates[CSA], hf.index_head_dim, blocks=2),
            index_heads=hf.index_n_heads,
            index_top_k=hf.index_topk,
            compressed_frequencies=_read_rope(hf, "compress").frequencies,
            streams=hf.hc_mult,
            sinkhorn_rounds=hf.hc_sinkhorn_iters,
            stream_eps=hf.hc_eps,
            gate_sum=hf.routed_scaling_factor,
        )

    @classmethod
    def fp8_block(cls, config: Mapping[str, object]) -> tuple[int, int]:
        return read_fp8_block(config)

    @classmethod
    def rename_tensors(cls, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return native_tensors(tensors)

    def embedding_and_head(self) -> V4EmbeddingAndHead:
        return V4EmbeddingAndHead(self.arch)

    def block(self) -> Block:
        return Block(self.arch)

    def describe(self, name: str, weight: Weight) -> Weight:
        arch = self.arch
        for compression in arch.compressions(*arch.kinds):
            if f".{compression.name}." in name:
                layers = arch.layers_of(compression.kind)
                weight = dataclasses.replace(weight, layers=layers)
        return dataclasses.replace(weight, stored=native_name(name), precise=weight.precise or name == "lm_head.weight")

    def row_order(self, row_length: int) -> Int[np.ndarray, " {row_length}"]:
        return np.arange(row_length)

    def packed(
        self, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"], visible_until: Int[Array, " tokens"]
    ) -> RunLayer[Block]:
        new_history = partial(PackedHistory, self.arch, positions, self.layout)
        return lambda block, x, layer, routes: block(x, tokens, positions, layer, new_history, routes, self.layout)

    @property
    def page_multiple(self) -> int:
        """A page holds whole blocks of every compressor."""
        return math.lcm(self.arch.csa.ratio, self.arch.hca.ratio)

    def describe_cache(self, size: CacheSize) -> list[dict[str, CacheArray]]:
        return [describe_layer(self.arch, kind, size, self.layout) for kind in self.arch.kinds]

    def cached(self, batch: PagedBatch, cache: list[LayerCache]) -> RunLayer[Block]:
        def run(block: Block, x: Residual, layer: LayerNumber, routes: Routes | None) -> LayerOutput:
            new_history = partial(CachedHistory, self.arch, batch, cache[layer], self.layout)
            return block(x, batch.tokens, batch.positions, layer, new_history, routes, self.layout)

        return run

    def keys_seen(self, positions: Int[np.ndarray, " tokens"]) -> float:
        arch = self.arch
        lengths = positions.astype(np.int64) + 1
        entries = {
            CSA: np.minimum(lengths // arch.csa.ratio, arch.index_top_k).sum(),
            HCA: (lengths // arch.hca.ratio).sum(),
        }
        return float(np.minimum(lengths, arch.window).sum() + np.mean([entries.get(kind, 0) for kind in arch.kinds]))

    def keys_scored(self, row_length: int, sequence_length: int) -> float:
        return self.keys_seen(np.arange(sequence_length)) / sequence_length


def _read_rope(hf: "transformers.PreTrainedConfig", label: str) -> Rope:
    return read_rope(hf.rope_parameters[label], hf.qk_rope_head_dim, hf.max_position_embeddings)
