"""What comes before and after the layers."""

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.norms import model_norm
from jaxrl.models.parts.weight import Matrix
from jaxrl.parallel.sharding import Layout


def look_up(
    table: Float[Array, "vocab width"], tokens: Int[Array, " tokens"], layout: Layout
) -> Float[Array, "tokens width"]:
    """Each token's row, in the compute type."""
    if layout.for_sampling:
        return layout.constrain(table[tokens].astype(layout.dtype), "tokens", None)
    # Each device looks up all tokens in its own columns and trades those, so the table is never gathered.
    columns = layout.constrain(table[layout.constrain(tokens, "copies")], "copies", "embed")
    return layout.constrain(columns.astype(layout.dtype), "tokens", None)


class EmbeddingAndHead(nnx.Module):
    """The embedding table, the final norm and the output table."""

    def __init__(self, arch: Architecture) -> None:
        self.tied = arch.tied
        self.embedding_scale = arch.embedding_scale
        self.embed_tokens = Matrix((arch.vocab, arch.width), "vocab", "embed")
        self.norm = model_norm(arch)
        if not arch.tied:
            self.lm_head = Matrix((arch.vocab, arch.width), "vocab", "embed")

    def embed(self, tokens: Int[Array, " tokens"], layout: Layout) -> Float[Array, "tokens width"]:
        """The first layer's input."""
        embedded = look_up(self.embed_tokens(), tokens, layout)
        return embedded if self.embedding_scale == 1 else embedded * self.embedding_scale

    def layer_inputs(
        self, tokens: Int[Array, " tokens"], embedded: Float[Array, "... tokens width"], layout: Layout
    ) -> Float[Array, "layers tokens layer_width"] | None:
        """Each layer's `LayerCall.layer_input`, in a model that has those."""
        return None

    def final_hidden(self, x: Float[Array, "tokens width"], layout: Layout) -> Float[Array, "tokens width"]:
        """The head's input, from the last layer's output."""
        return self.norm(x)

    def head(self) -> Float[Array, "vocab width"]:
        """The output table."""
        return self.embed_tokens() if self.tied else self.lm_head()
