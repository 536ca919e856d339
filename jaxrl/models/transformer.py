"""The decoder, and its passes as pure functions of a flat dict of weights."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, Integer

from jaxrl.kernels.head import precision_of
from jaxrl.kernels.matmul import project
from jaxrl.kernels.paged.types import LayerCache, PagedBatch
from jaxrl.models.architecture import Architecture
from jaxrl.models.families import family_named
from jaxrl.models.family import Family, Residual
from jaxrl.models.parts.embedding import EmbeddingAndHead
from jaxrl.models.parts.linear import add_adapters
from jaxrl.models.parts.weight import NO_LORA, Lora, Weight
from jaxrl.parallel.sharding import ArrayT, Layout

T = TypeVar("T")
Model = TypeVar("Model", bound="Transformer")
ModuleT = TypeVar("ModuleT", bound=nnx.Module)

# Weights by dotted name, as arrays or as `ShapeDtypeStruct`s. Those under `layers.` are stacked along a first axis.
Params = dict[str, Any]
# The experts that each token went to in each layer. None in a dense model.
AllRoutes = Int[Array, "layers tokens top_k"] | None

_policies = jax.checkpoint_policies
# What a layer keeps for the backward pass, by `memory.remat`.
_REMAT = {
    "full": _policies.nothing_saveable,
    "attention": _policies.save_only_these_names("attention"),
    "offload": _policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["input"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
    # Elementwise work is fused into the backward pass: storing and fetching its results would cost more.
    "none": _policies.save_only_these_names("attention", "matmul"),
}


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


class _WithProxy(NamedTuple):
    """A weight whose gradient goes to `proxy`, an array of the same shape and a narrower type."""

    value: Array
    proxy: Array


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cast_like_proxy(platform: str, value: Array, proxy: Array) -> Array:
    """Casts one layer's weight. Given a plain cast, XLA moves it out of the scan and holds a copy of every layer."""
    if platform != "tpu":
        return lax.optimization_barrier(value).astype(proxy.dtype)
    # The TPU compiler narrows arrays straight through a barrier, but not through this, which rounds as the cast does.
    narrow = jnp.finfo(proxy.dtype)
    return lax.reduce_precision(value, narrow.nexp, narrow.nmant).astype(proxy.dtype)


_cast_like_proxy.defjvp(lambda platform, inputs, tangents: (_cast_like_proxy(platform, *inputs), tangents[1]))


class Transformer:
    """A model without its weights. `weights` describes them; each pass takes them as `params`."""

    def __init__(self, arch: Architecture, layout: Layout, lora: Lora = NO_LORA, remat: str = "full") -> None:
        self.arch = arch
        self.layout = layout
        self.lora = lora
        self.remat = remat
        family = self.family
        self._embedding_and_head, outside_layers = _split(family.embedding_and_head())
        block = family.block()
        add_adapters([block], lora)
        self._block, in_layer = _split(block)
        self.weights = {name: family.describe(name, weight) for name, weight in outside_layers.items()}
        for name, weight in in_layer.items():
            weight = family.describe(f"layers.{name}", weight)
            shape = (len(weight.layers) or arch.layers, *weight.shape)
            self.weights[f"layers.{name}"] = dataclasses.replace(weight, shape=shape, axes=("layers", *weight.axes))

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
        return self.family.shares_prompts

    def row_order(self, row_length: int) -> Int[np.ndarray, " {row_length}"]:
        """Which token of a row lies at each place, over the context shards."""
        return self.family.row_order(row_length)

    def is_trained(self, name: str) -> bool:
        return self.weights[name].adapter if self.lora.rank else self.weights[name].trained

    def value_and_grad(
        self, function: Callable[[Params], tuple[Array, T]], params: Params
    ) -> tuple[tuple[Array, T], Params]:
        """Like `jax.value_and_grad` with `has_aux`, but the layers' matrices get their gradients in the compute type.

        That is the type they are computed in, so nothing is lost. Plain autodiff would widen them to float32 while the
        activations are still held, at the peak of memory.
        """
        dtype = self.layout.stack_dtype
        proxies = {
            name: jnp.zeros(value.shape, dtype)  # never read, so never allocated
            for name, value in params.items()
            if name.startswith("layers.") and value.ndim > 2 and value.dtype != dtype and not self.weights[name].precise
        }

        def through_proxies(inputs: Params) -> tuple[Array, T]:
            return function(inputs | {name: _WithProxy(params[name], inputs[name]) for name in proxies})

        return jax.value_and_grad(through_proxies, has_aux=True)(params | proxies)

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
        run = self.family.cached(batch, cache)
        x = embedding_and_head.embed(batch.tokens, self.layout)
        # A layer is bound to every kind of weight, even those that only other layers have and use.
        of_any_layer = {name: weight for layer in params.layers for name, weight in layer.items()}
        new_cache = []
        all_routes = []
        for number, own in enumerate(params.layers):
            block = _bind(self._block, _layer_params(of_any_layer | own))
            x, layer_cache, routes = run(block, x, number, None)
            assert layer_cache is not None
            new_cache.append(layer_cache)
            if routes is not None:
                all_routes.append(routes)
        return self._logits(embedding_and_head, x), new_cache, jnp.stack(all_routes) if all_routes else None

    def places_in_stacks(self, layer: int) -> dict[str, int]:
        """The weights that a layer has, each with the layer's place in its stack."""
        places = {}
        for name, weight in self.weights.items():
            layers = weight.layers or range(self.arch.layers)
            if "layers" in weight.axes and layer in layers:
                places[name] = layers.index(layer)
        return places

    def _scan_layers(
        self, embedding_and_head: EmbeddingAndHead, params: Params, rows: Rows
    ) -> tuple[Residual, AllRoutes]:
        """Embeds packed rows and runs all layers over them, in one rematerialised scan."""
        run = self.family.packed(rows.tokens, rows.positions, rows.visible_until)
        stacks = _layer_params(params)
        # A stack that only some layers have is too short to scan over, so each layer looks up its place in it.
        short_stacks = {name: stack for name, stack in stacks.items() if self.weights[f"layers.{name}"].layers}
        full_stacks = {name: stack for name, stack in stacks.items() if name not in short_stacks}
        places = {name: self._places_in_short_stack(name) for name in short_stacks}
        embedded = embedding_and_head.embed(rows.tokens, self.layout)
        carried_dtype = jnp.promote_types(embedded.dtype, self.layout.stack_dtype)

        def layer(x: Residual, inputs: tuple[Params, Params, Array, Array | None]) -> tuple[Residual, Array | None]:
            params, places, number, replayed = inputs
            params = params | {name: layer_of(short_stacks[name], place) for name, place in places.items()}
            for name, value in params.items():
                if isinstance(value, _WithProxy):
                    params[name] = _cast_like_proxy(self.layout.platform, *value)
            x = checkpoint_name(x, "input").astype(embedded.dtype)
            x, _, routes = run(_bind(self._block, _on_device(params)), x, number, replayed)
            return x.astype(carried_dtype), routes

        replayed = None if rows.routes is None else rows.routes.swapaxes(0, 1)
        rematerialised = jax.checkpoint(layer, policy=_REMAT[self.remat], prevent_cse=False)
        inputs = (full_stacks, places, jnp.arange(self.arch.layers), replayed)
        x, routes = lax.scan(rematerialised, embedded.astype(carried_dtype), inputs)
        return x.astype(embedded.dtype), routes

    def _places_in_short_stack(self, name: str) -> Int[np.ndarray, " layers"]:
        """Each layer's place in a stack. A layer without that weight gets the first, and never uses it."""
        layers = self.weights[f"layers.{name}"].layers
        return np.asarray([layers.index(i) if i in layers else 0 for i in range(self.arch.layers)], np.int32)

    def _bind_embedding_and_head(self, params: Params) -> EmbeddingAndHead:
        outside_layers = {name: value for name, value in params.items() if not name.startswith("layers.")}
        return _bind(self._embedding_and_head, _on_device(outside_layers))

    def _logits(self, embedding_and_head: EmbeddingAndHead, x: Residual) -> Float[Array, "tokens vocab"]:
        hidden = embedding_and_head.final_hidden(x, self.layout)
        table = embedding_and_head.head().astype(hidden.dtype)
        logits = project(hidden, table, self.layout, jnp.float32, precision_of(hidden.dtype))
        return self.layout.constrain(logits, "tokens", "vocab")


def layer_of(stack: T, place: Int[Array, ""]) -> T:
    """One layer's part of a stacked array, or of each in a tree of them."""
    take = partial(lax.dynamic_index_in_dim, index=place, axis=0, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(take, stack)


def _split(module: ModuleT) -> tuple[nnx.GraphDef[ModuleT], dict[str, Weight]]:
    """A module's structure, and the descriptions of its weights by dotted name."""
    graph, state = nnx.split(module)
    return graph, traverse_util.flatten_dict(nnx.to_pure_dict(state), sep=".")


def _bind(graph: nnx.GraphDef[ModuleT], params: Params) -> ModuleT:
    """The module with arrays for its weights, ready to call."""
    return nnx.merge(graph, traverse_util.unflatten_dict(params, sep="."))


def _layer_params(params: Params) -> Params:
    return {name.removeprefix("layers."): value for name, value in params.items() if name.startswith("layers.")}


def _on_device(params: Params) -> Params:
    """Brings over the weights that are kept in host memory."""
    device = jax.memory.Space.Device
    return {
        name: value if jax.typeof(value).memory_space == device else jax.device_put(value, device)
        for name, value in params.items()
    }
