"""What comes before and after the layers."""

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.norms import RMSNorm
from jaxrl.models.parts.weight import Matrix
from jaxrl.parallel.sharding import Layout


class EmbeddingAndHead(nnx.Module):
    """The embedding table, the final norm and the output table."""

    def __init__(self, arch: Architecture) -> None:
        self.tied = arch.tied
        self.embed_tokens = Matrix((arch.vocab, arch.width), "vocab", "embed")
        self.norm = RMSNorm(arch.width, arch.norm_eps)
        if not arch.tied:
            self.lm_head = Matrix((arch.vocab, arch.width), "vocab", "embed")

    def embed(self, tokens: Int[Array, " tokens"], layout: Layout) -> Float[Array, "tokens width"]:
        """The first layer's input."""
        if layout.for_sampling:
            return layout.constrain(self.embed_tokens()[tokens].astype(layout.dtype), "tokens", None)
        # Each device looks up all tokens in its own columns and trades those, so the table is never gathered.
        columns = layout.constrain(self.embed_tokens()[layout.constrain(tokens, "copies")], "copies", "embed")
        return layout.constrain(columns.astype(layout.dtype), "tokens", None)

    def final_hidden(self, x: Float[Array, "tokens width"], layout: Layout) -> Float[Array, "tokens width"]:
        """The head's input, from the last layer's output."""
        return self.norm(x)

    def head(self) -> Float[Array, "vocab width"]:
        """The output table."""
        return self.embed_tokens() if self.tied else self.lm_head()
