"""A model's sizes and options, as its family reads them from a Hugging Face `config.json`."""

from dataclasses import dataclass

from jaxrl.parallel.mesh import Dimension, Dimensions


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What the shared parts need to know of a model. A family that needs more subclasses this."""

    family: str  # the config's `model_type`
    vocab: int
    width: int  # the hidden size
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # of one expert, in a mixture of experts
    norm_eps: float
    tied: bool  # whether the embedding table is also the output head
    rope_frequencies: tuple[float, ...]
    max_positions: int
    rope_gain: float = 1.0
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    experts: int = 0  # 0 in a dense model
    top_k: int = 0  # experts for each token
    normalize_gates: bool = False
    swiglu_limit: float | None = None

    @property
    def residual_width(self) -> int:
        """How many values each token carries from one layer to the next."""
        return self.width

    def dimensions(self) -> Dimensions:
        """The sizes that a mesh has to divide."""
        return {
            "number of experts": Dimension("experts", self.experts or 1),
            "hidden size": Dimension("embed", self.width),
            **self.attention_dimensions(),
            "MLP width": Dimension("mlp", self.mlp_width),
            "vocabulary": Dimension("vocab", self.vocab),
        }

    def attention_dimensions(self) -> Dimensions:
        """Those of `dimensions` that depend on the kind of attention."""
        return {"number of key-value heads": Dimension("heads", self.kv_heads)}
