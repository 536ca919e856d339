"""The decoder, and its passes as pure functions of a flat dict of weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Integer

from jaxrl.kernels.head import precision_of, soft_capped
from jaxrl.kernels.matmul import project
from jaxrl.kernels.paged.types import LayerCache, PagedBatch
from jaxrl.models.architecture import Architecture, LayerSpec
from jaxrl.models.checkpoints.names import with_slots
from jaxrl.models.families import family_named
from jaxrl.models.family import Family
from jaxrl.models.gradient_sums import Summed
from jaxrl.models.parts.call import Inputs, LayerCall, Prepared, Routes
from jaxrl.models.parts.embedding import EmbeddingAndHead
from jaxrl.models.parts.weight import NO_LORA, Lora
from jaxrl.models.scan import AllRoutes, LayerScan, Residual, routes_of
from jaxrl.models.stacks import Params as Params
from jaxrl.models.stacks import Stack, bind, build_stages, split
from jaxrl.parallel.sharding import ArrayT, Layout

T = TypeVar("T")
Model = TypeVar("Model", bound="Transformer")


class Rows(NamedTuple, Generic[ArrayT]):
    """The model's input in training: packed rows, end to end."""

    tokens: Int[ArrayT, "*stack tokens"]
    positions: Int[ArrayT, "*stack tokens"]  # in each token's own sequence
    visible_until: Int[ArrayT, "*stack tokens"]  # the last place in the row that may attend to each token
    routes: Integer[ArrayT, "*stack tokens layers top_k"] | None = None  # to replay

    @staticmethod
    def padding(shape: tuple[int, int], vocab: int) -> "Rows":
        """[rows, row length] of tokens that see only themselves. They differ, so as not to crowd one expert."""
        places = np.tile(np.arange(shape[1], dtype=np.int32), (shape[0], 1))
        return Rows(places % vocab, np.zeros(shape, np.int32), places)


class UnstackedParams(NamedTuple):
    """Weights as the sampler holds them: one array for each layer, in place of the stacks."""

    embedding_and_head: Params
    layers: list[Params]


class Transformer:
    """A model without its weights. `weights` describes them; each pass takes them as `params`."""

    def __init__(self, arch: Architecture, layout: Layout, lora: Lora = NO_LORA, remat: str = "full") -> None:
        self.arch = arch
        self.layout = layout
        self.lora = lora
        self.remat = remat
        family = self.family
        self._embedding_and_head, outside_layers = split(family.embedding_and_head())
        self._stages = build_stages(family, lora)
        self.stacks = [stack for stage in self._stages for stack in stage]
        weights = {name: family.describe(name, weight) for name, weight in outside_layers.items()}
        for stack in self.stacks:
            weights |= stack.weights
        self.weights = with_slots(weights, family.fused)

    def on(self: Model, layout: Layout) -> Model:
        """The same model on another mesh. Describing its weights again would be slow."""
        moved = copy.copy(self)
        moved.layout = layout
        return moved

    @property
    def family(self) -> Family:
        return family_named(self.arch.family)(self.arch, self.layout)

    @property
    def shares_prompts(self) -> bool:
        """Whether a group's responses can attend to one packed copy of their prompt."""
        return all(mixer.shares_prompts for mixer in self.arch.mixers)

    def row_order(self, row_length: int) -> Int[np.ndarray, " {row_length}"]:
        """Which token of a row lies at each place, over the context shards."""
        return self.family.row_order(row_length)

    def is_trained(self, name: str) -> bool:
        return self.weights[name].adapter if self.lora.rank else self.weights[name].trained

    def add_gradients(
        self, function: Callable[[Params], tuple[Array, T]], params: Params, totals: Params
    ) -> tuple[Params, T]:
        """`totals` plus the gradient of `function`'s first result, and its second result.

        `function` must run the layers with `params` exactly once, since their backward pass does the adding.
        """
        slots = {name: jnp.zeros_like(total) for name, total in totals.items() if name.startswith("layers.")}

        def through_slots(inputs: Params) -> tuple[Array, T]:
            return function(inputs | {name: Summed(params[name], totals[name], inputs[name]) for name in slots})

        found, second = jax.grad(through_slots, has_aux=True)(params | slots)
        return {name: found[name] if name in slots else totals[name] + found[name] for name in params}, second

    def hidden(self, params: Params, rows: Rows) -> tuple[Float[Array, "tokens width"], AllRoutes]:
        """Runs packed rows. Returns the head's input, in the type that the head computes in, and the routes."""
        embedding_and_head = self._bind_embedding_and_head(params)
        x, routes = self._scan_layers(embedding_and_head, params, rows)
        return embedding_and_head.final_hidden(x, self.layout), routes

    def head(self, params: Params) -> Float[Array, "vocab width"]:
        """The output table."""
        return self._bind_embedding_and_head(params).head()

    def logits(self, params: Params, rows: Rows) -> Float[Array, "tokens vocab"]:
        """All logits of packed rows, for comparing with other implementations. Training never builds them."""
        embedding_and_head = self._bind_embedding_and_head(params)
        x, _ = self._scan_layers(embedding_and_head, params, rows)
        return self._logits(embedding_and_head, x)

    def extend(
        self, params: UnstackedParams, cache: list[LayerCache], batch: PagedBatch
    ) -> tuple[Float[Array, "tokens vocab"], list[LayerCache], AllRoutes]:
        """Runs new tokens of cached sequences. Returns their logits, the new cache and the routes.

        The layers are unrolled: slicing a stack would copy every weight for every token.
        """
        embedding_and_head = self._bind_embedding_and_head(params.embedding_and_head)
        inputs = Inputs(batch.tokens, batch.positions, self.layout, batch=batch)
        x = embedding_and_head.embed(batch.tokens, self.layout)
        layer_inputs = embedding_and_head.layer_inputs(batch.tokens, x, self.layout)
        # A layer is bound to all weights of its stack, even those that only other layers have and use.
        of_any_layer = {name: weight for layer in params.layers for name, weight in layer.items()}
        runs: dict[LayerSpec, Callable[..., tuple[Residual, LayerCache, Routes | None]]] = {}
        new_cache: list[LayerCache] = []
        all_routes = []
        for number, spec in enumerate(self.arch.layer_specs):
            stack = self.stack_of(number)
            lender = spec.mixer.keys_from
            borrowed = None if lender is None else new_cache[lender]
            if spec not in runs:
                prepared = spec.mixer.prepare(inputs, borrowed or cache[number])
                # The compiler inlines it. Jitting only saves tracing every layer.
                runs[spec] = jax.jit(partial(self._extend_layer, stack, inputs, prepared, number))
            weights = stack.own(of_any_layer | params.layers[number])
            layer_input = None if layer_inputs is None else layer_inputs[number]
            x, layer_cache, routes = runs[spec](weights, x, cache[number], layer_input, borrowed)
            new_cache.append(layer_cache)
            if routes is not None:
                all_routes.append(routes)
        return self._logits(embedding_and_head, x), new_cache, jnp.stack(all_routes) if all_routes else None

    def stack_of(self, layer: int) -> Stack:
        return next(stack for stack in self.stacks if layer in stack.layers)

    def places_in_stacks(self, layer: int) -> dict[str, int]:
        """The weights that a layer has, each with the layer's place in its stack."""
        stack = self.stack_of(layer)
        places = {}
        for name, weight in stack.weights.items():
            layers = weight.layers or stack.layers
            if layer in layers:
                places[name] = layers.index(layer)
        return places

    def _extend_layer(
        self,
        stack: Stack,
        inputs: Inputs,
        prepared: Prepared,
        number: int,
        weights: Params,
        x: Residual,
        cache: LayerCache,
        layer_input: Float[Array, "tokens layer_width"] | None,
        borrowed: LayerCache | None,
    ) -> tuple[Residual, LayerCache, Routes | None]:
        call = LayerCall(
            inputs=inputs, prepared=prepared, number=number, layer_input=layer_input, borrowed=borrowed, cache=cache
        )
        x = bind(stack.block, weights)(x, call)
        return x, call.cache, routes_of(call, self.arch)

    def _scan_layers(
        self, embedding_and_head: EmbeddingAndHead, params: Params, rows: Rows
    ) -> tuple[Residual, AllRoutes]:
        """Embeds packed rows and runs all layers over them."""
        inputs = Inputs(rows.tokens, rows.positions, self.layout, rows.visible_until)
        embedded = embedding_and_head.embed(rows.tokens, self.layout)
        layer_inputs = embedding_and_head.layer_inputs(rows.tokens, embedded, self.layout)
        replayed = None if rows.routes is None else rows.routes.swapaxes(0, 1)
        return LayerScan(self.arch, params, inputs, self.remat, layer_inputs, replayed).run(self._stages, embedded)

    def _bind_embedding_and_head(self, params: Params) -> EmbeddingAndHead:
        outside_layers = {name: value for name, value in params.items() if not name.startswith("layers.")}
        return bind(self._embedding_and_head, outside_layers)

    def _logits(self, embedding_and_head: EmbeddingAndHead, x: Residual) -> Float[Array, "tokens vocab"]:
        hidden = embedding_and_head.final_hidden(x, self.layout)
        table = embedding_and_head.head().astype(hidden.dtype)
        logits = project(hidden, table, self.layout, jnp.float32, precision_of(hidden.dtype))
        return self.layout.constrain(soft_capped(logits, self.arch.logit_cap), "tokens", "vocab")
