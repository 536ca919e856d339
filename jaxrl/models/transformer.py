"""The decoder, and its passes as pure functions of a flat dict of weights."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxrl.kernels.head import precision_of, target_logprobs
from jaxrl.kernels.matmul import project
from jaxrl.kernels.paged.types import LayerCache, PagedBatch
from jaxrl.models.architecture import Architecture
from jaxrl.models.deepseek.family import DeepseekV4
from jaxrl.models.family import Family
from jaxrl.models.layers import Lora, Weight
from jaxrl.models.standard import Ends, Standard
from jaxrl.parallel.sharding import Layout

# Weights by dotted name. Those under `layers.` are stacked along a first axis.
Params = dict[str, Any]

_policies = jax.checkpoint_policies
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


class Rows(NamedTuple):
    """Packed rows, end to end."""

    tokens: Any
    positions: Any
    visible_until: Any
    routes: Any = None  # [tokens, layers, top_k] to replay

    @staticmethod
    def padding(shape: tuple[int, int], vocab: int) -> "Rows":
        """[rows, row length] of tokens that see only themselves. They differ, so as not to crowd one expert."""
        places = np.tile(np.arange(shape[1], dtype=np.int32), (shape[0], 1))
        return Rows(places % vocab, np.zeros(shape, np.int32), places)


class UnstackedParams(NamedTuple):
    """Weights with one array for each layer, in place of the stacks."""

    ends: Params
    layers: list[Params]


class _Tapped(NamedTuple):
    """A weight whose gradient goes to `tap`, an array of another type."""

    value: jax.Array
    tap: jax.Array


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _read_tapped(platform: str, value: jax.Array, tap: jax.Array) -> jax.Array:
    """Given a plain cast, XLA moves it out of the scan and holds a second copy of every layer."""
    if platform != "tpu":
        return lax.optimization_barrier(value).astype(tap.dtype)
    # The TPU compiler narrows arrays straight through a barrier, but not through this, which rounds as the cast does.
    narrow = jnp.finfo(tap.dtype)
    return lax.reduce_precision(value, narrow.nexp, narrow.nmant).astype(tap.dtype)


_read_tapped.defjvp(lambda platform, inputs, tangents: (_read_tapped(platform, *inputs), tangents[1]))


class Transformer:
    """A model without its weights. `weights` describes them; each pass takes them as `params`."""

    def __init__(self, arch: Architecture, layout: Layout, lora: Lora = Lora(), remat: str = "full") -> None:  # noqa: B008
        self.arch, self.layout, self.lora, self.remat = arch, layout, lora, remat
        self._ends, ends = _split(self.family.ends())
        self._block, block = _split(self.family.block(lora))
        self.weights = {name: self.family.describe(name, w) for name, w in ends.items()}
        for name, w in ((f"layers.{name}", w) for name, w in block.items()):
            w = self.family.describe(name, w)
            stack = len(w.layers) or arch.layers
            self.weights[name] = dataclasses.replace(w, shape=(stack, *w.shape), axes=("layers", *w.axes))

    def on(self, layout: Layout) -> "Transformer":
        """The same model on another mesh. Describing its weights again would be slow."""
        moved = copy.copy(self)
        moved.layout = layout
        return moved

    @property
    def family(self) -> Family:
        arch = self.arch
        return DeepseekV4(arch, arch.deepseek, self.layout) if arch.deepseek else Standard(arch, self.layout)

    @property
    def shares_prompts(self) -> bool:
        return self.family.shares_prompts

    def row_order(self, row_length: int) -> np.ndarray:
        """Which token of a row lies at each place, over the context shards."""
        return self.family.row_order(row_length)

    def is_trained(self, name: str) -> bool:
        return self.weights[name].adapter if self.lora.rank else self.weights[name].trained

    def value_and_grad(self, function: Callable[[Params], Any], params: Params) -> tuple[Any, Params]:
        """Like `jax.value_and_grad` with `has_aux`, but the layers' matrices get theirs in the compute type.

        That is the type they are computed in, so nothing is lost. Plain autodiff would widen them to float32 while the
        activations are still held, at the peak of memory.
        """
        dtype = self.layout.stack_dtype
        narrow = [n for n, w in params.items() if n.startswith("layers.") and w.ndim > 2 and w.dtype != dtype]
        narrow = [name for name in narrow if not self.weights[name].precise]
        taps = {name: jnp.zeros(params[name].shape, dtype) for name in narrow}  # never read, so never allocated

        def through_taps(inputs: Params) -> Any:
            return function(inputs | {name: _Tapped(params[name], inputs[name]) for name in narrow})

        return jax.value_and_grad(through_taps, has_aux=True)(params | taps)

    def logprobs(
        self, params: Params, rows: Rows, targets: jax.Array, needed: jax.Array, temperature: float
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """Log-probability of each target and the entropy where `needed`, and the routes [layers, tokens, top_k]."""
        hidden, routes = self.hidden(params, rows)
        return *target_logprobs(hidden, self.head(params), targets, needed, temperature, self.layout), routes

    def hidden(self, params: Params, rows: Rows) -> tuple[jax.Array, jax.Array | None]:
        """The head's input, in the type that the head computes in, and the routes."""
        ends = self._bind_ends(params)
        x, routes = self._scan(ends, params, rows)
        return ends.finish(x, self.layout), routes

    def head(self, params: Params) -> jax.Array:
        """The output table, [vocab, width]."""
        return self._bind_ends(params).head()

    def logits(self, params: Params, rows: Rows) -> jax.Array:
        """All logits. For comparing with other implementations; training never builds them."""
        ends = self._bind_ends(params)
        return self._logits(ends, self._scan(ends, params, rows)[0])

    def extend(
        self, params: UnstackedParams, cache: list[LayerCache], batch: PagedBatch
    ) -> tuple[jax.Array, list[LayerCache], jax.Array | None]:
        """Runs new tokens of cached sequences. Returns their logits, the new cache and the routes.

        The layers are unrolled: slicing a stack would copy every weight for every token.
        """
        ends = self._bind_ends(params.ends)
        run = self.family.cached(batch, cache)
        x = ends.embed(batch.tokens, self.layout)
        # A layer is bound to every kind of weight, even those that only other layers have and use.
        of_any_layer = {name: weight for layer in params.layers for name, weight in layer.items()}
        new_cache = []
        all_routes = []
        for number, own in enumerate(params.layers):
            block = _bind(self._block, _layer_params(of_any_layer | own))
            x, layer_cache, routes = run(block, x, number, None)
            new_cache.append(layer_cache)
            all_routes.append(routes)
        return self._logits(ends, x), new_cache, jnp.stack(all_routes) if self.arch.experts else None

    def places_in_stacks(self, layer: int) -> dict[str, int]:
        """The weights that a layer has, each with the layer's place in its stack."""
        stacks = {name: w.layers or range(self.arch.layers) for name, w in self.weights.items() if "layers" in w.axes}
        return {name: layers.index(layer) for name, layers in stacks.items() if layer in layers}

    def _scan(self, ends: Ends, params: Params, rows: Rows) -> tuple[jax.Array, jax.Array | None]:
        run = self.family.packed(rows.tokens, rows.positions, rows.visible_until)
        stacks = _layer_params(params)
        # A stack that only some layers have is too short to scan over, so each layer looks up its place in it.
        short = {name: stacks.pop(name) for name in list(stacks) if self.weights[f"layers.{name}"].layers}
        places = {name: np.asarray(self._places(name), np.int32) for name in short}

        def layer(x: jax.Array, inputs: tuple[Params, Params, jax.Array, Any]) -> tuple[jax.Array, Any]:
            params, places, number, replayed = inputs
            params = params | {name: layer_of(short[name], place) for name, place in places.items()}
            read = partial(_read_tapped, self.layout.platform)
            params = {name: read(*w) if isinstance(w, _Tapped) else w for name, w in params.items()}
            x = checkpoint_name(x, "input").astype(first.dtype)
            x, _, routes = run(_bind(self._block, _on_device(params)), x, number, replayed)
            return x.astype(carried), routes

        first = ends.embed(rows.tokens, self.layout)
        carried = jnp.promote_types(first.dtype, self.layout.stack_dtype)
        replayed = None if rows.routes is None else rows.routes.swapaxes(0, 1)
        layer = jax.checkpoint(layer, policy=_REMAT[self.remat], prevent_cse=False)
        inputs = (stacks, places, jnp.arange(self.arch.layers), replayed)
        x, routes = lax.scan(layer, first.astype(carried), inputs)
        return x.astype(first.dtype), routes

    def _places(self, name: str) -> list[int]:
        """Each layer's place in a stack. A layer without that weight gets the first, and never uses it."""
        layers = self.weights[f"layers.{name}"].layers or range(self.arch.layers)
        return [layers.index(i) if i in layers else 0 for i in range(self.arch.layers)]

    def _bind_ends(self, params: Params) -> Ends:
        return _bind(self._ends, _on_device({n: w for n, w in params.items() if not n.startswith("layers.")}))

    def _logits(self, ends: Ends, x: jax.Array) -> jax.Array:
        layout = self.layout
        hidden = ends.finish(x, layout)
        logits = project(hidden, ends.head().astype(hidden.dtype), layout, jnp.float32, precision_of(hidden.dtype))
        return layout.constrain(logits, "tokens", "vocab")


def _split(module: nnx.Module) -> tuple[Any, dict[str, Weight]]:
    graph, state = nnx.split(module)
    return graph, traverse_util.flatten_dict(nnx.to_pure_dict(state), sep=".")


def _bind(graph: Any, params: Params) -> Any:
    return nnx.merge(graph, traverse_util.unflatten_dict(params, sep="."))


def _layer_params(params: Params) -> Params:
    return {name.removeprefix("layers."): w for name, w in params.items() if name.startswith("layers.")}


def layer_of(stack: Any, place: jax.Array) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, place, 0, False, allow_negative_indices=False), stack)


def _on_device(params: Params) -> Params:
    """Weights kept in host memory come over as they are needed."""
    device = jax.memory.Space.Device
    return {
        name: w if jax.typeof(w).memory_space == device else jax.device_put(w, device) for name, w in params.items()
    }
