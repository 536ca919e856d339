"""The value model: a decoder whose head gives one number for each token."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.weight import Lora, Weight
from jaxrl.models.transformer import Params, Rows, Transformer
from jaxrl.parallel.sharding import Layout


class Critic(Transformer):
    """A decoder with a value head. The head starts at 0; like an adapter, it is always trained and in no checkpoint."""

    def __init__(self, arch: Architecture, layout: Layout, lora: Lora, remat: str) -> None:
        without_output_table = dataclasses.replace(arch, tied=True)
        super().__init__(without_output_table, layout, lora, remat)
        for name, size in (("value_head.weight", arch.width), ("value_head.bias", 1)):
            self.weights[name] = Weight((size,), (None,), precise=True, decayed=False, adapter=True)

    def values(self, params: Params, rows: Rows) -> Float[Array, " tokens"]:
        """The value of the state in which each token's target is chosen."""
        body = {name: value for name, value in params.items() if not name.startswith("value_head.")}
        hidden, _ = self.hidden(body, rows._replace(routes=None))
        return (hidden.astype(jnp.float32) * params["value_head.weight"]).sum(1) + params["value_head.bias"]
