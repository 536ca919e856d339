"""Runs the layers in training: one scan for each stage, with each layer rematerialised on its own.

A scan takes whole stacks and gives whole gradients, so nothing is copied out of them or added into them.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, Integer

from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.call import Inputs, LayerCall, LentKeys, Routes
from jaxrl.models.stacks import Params, Stack, bind, layer_of

# What passes from layer to layer. A family may carry several streams, on a first axis.
Residual = Float[Array, "... tokens width"]
# The experts that each token went to in each layer: zeros in a dense layer, and None in a dense model.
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


class WithProxy(NamedTuple):
    """A weight whose gradient goes to `proxy`, an array of the same shape and a narrower type."""

    value: Array
    proxy: Array


def _cast(platform: str, value: Array, dtype: np.dtype) -> Array:
    """Casts one layer's weight. Given a plain cast, XLA moves it out of the scan and holds a copy of every layer."""
    if platform != "tpu":
        return lax.optimization_barrier(value).astype(dtype)
    # The TPU compiler narrows arrays straight through a barrier, but not through this, which rounds as the cast does.
    narrow = jnp.finfo(dtype)
    return lax.reduce_precision(value, narrow.nexp, narrow.nmant).astype(dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cast_like_proxy(platform: str, value: Array, proxy: Array) -> Array:
    return _cast(platform, value, proxy.dtype)


@_cast_like_proxy.defjvp
def _tangent_of_proxy(platform: str, inputs: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Passes the proxy itself to nothing, so that the backward pass does not keep it."""
    value, proxy = inputs
    return _cast(platform, value, proxy.dtype), tangents[1]


class _Scanned(NamedTuple):
    """What a scan slices for each layer of a stack."""

    weights: Params
    places: dict[str, Array]  # in the weights that only some of the stack's layers have
    number: Array
    layer_input: Array | None
    replayed: Array | None


class _Made(NamedTuple):
    """What a layer gives beside the residual."""

    routes: Int[Array, "*repeats tokens top_k"] | None
    lent: LentKeys | None


class LayerScan:
    """One pass over packed rows."""

    def __init__(
        self,
        arch: Architecture,
        params: Params,
        inputs: Inputs,
        remat: str,
        layer_inputs: Float[Array, "layers tokens layer_width"] | None,
        replayed: Integer[Array, "layers tokens top_k"] | None,
    ) -> None:
        self._arch = arch
        self._params = params
        self._inputs = inputs
        self._policy = _REMAT[remat]
        self._layer_inputs = layer_inputs
        self._replayed = replayed
        self._prepared = {mixer: mixer.prepare(inputs, None) for mixer in arch.mixers}
        self._lent: dict[int | None, LentKeys] = {}  # by the number of the layer that lends

    def run(self, stages: list[list[Stack]], embedded: Residual) -> tuple[Residual, AllRoutes]:
        x = embedded.astype(jnp.promote_types(embedded.dtype, self._inputs.layout.stack_dtype))
        routes = []
        for stacks in stages:
            x, made = self._scan(stacks, x, embedded.dtype)
            for stack, (_, lent) in zip(stacks, made, strict=True):
                if lent is not None:
                    self._lent[stack.layers[-1]] = {name: by_layer[-1] for name, by_layer in lent.items()}
            if self._arch.experts:
                by_repeat = jnp.stack([each.routes for each in made if each.routes is not None], axis=1)
                routes.append(by_repeat.reshape(-1, *by_repeat.shape[2:]))
        return x.astype(embedded.dtype), jnp.concatenate(routes) if routes else None

    def _scan(self, stacks: list[Stack], x: Residual, dtype: np.dtype) -> tuple[Residual, list[_Made]]:
        # A loop of single layers keeps each recomputation in its place. Any other needs barriers for that: XLA would
        # start those of a whole period at once, and would merge that of a lone layer with the forward pass.
        needs_barriers = len(stacks) > 1 or len(stacks[0].layers) == 1
        rematerialised = partial(jax.checkpoint, policy=self._policy, prevent_cse=needs_barriers)

        def period(x: Residual, layers: list[_Scanned]) -> tuple[Residual, list[_Made]]:
            all_made = []
            for stack, layer in zip(stacks, layers, strict=True):
                x, made = rematerialised(partial(self._run_layer, stack, dtype))(x, layer)
                all_made.append(made)
            return x, all_made

        return lax.scan(period, x, [self._scanned(stack) for stack in stacks])

    def _scanned(self, stack: Stack) -> _Scanned:
        weights = stack.own(self._params)
        # A weight that only some layers have is too short to scan over, so each layer looks up its place in it.
        # The other layers get the first place, and never use it.
        places = {}
        for name, weight in stack.own(stack.weights).items():
            if weight.shape[0] < len(stack.layers):
                del weights[name]
                places[name] = jnp.asarray([weight.layers.index(i) if i in weight.layers else 0 for i in stack.layers])
        own = slice(stack.layers.start, stack.layers.stop, stack.layers.step)
        layer_inputs, replayed = jax.tree.map(lambda by_layer: by_layer[own], (self._layer_inputs, self._replayed))
        return _Scanned(weights, places, jnp.arange(self._arch.layers)[own], layer_inputs, replayed)

    def _run_layer(self, stack: Stack, dtype: np.dtype, x: Residual, layer: _Scanned) -> tuple[Residual, _Made]:
        looked_up = {name: layer_of(self._params[stack.prefix + name], place) for name, place in layer.places.items()}
        weights = layer.weights | looked_up
        for name, value in weights.items():
            if isinstance(value, WithProxy):
                weights[name] = _cast_like_proxy(self._inputs.layout.platform, *value)
        call = LayerCall(
            inputs=self._inputs,
            prepared=self._prepared[stack.spec.mixer],
            number=layer.number,
            layer_input=layer.layer_input,
            borrowed=self._lent.get(stack.spec.mixer.keys_from),
            replayed=layer.replayed,
            cache={},
        )
        output = bind(stack.block, weights)(checkpoint_name(x, "input").astype(dtype), call)
        return output.astype(x.dtype), _Made(routes_of(call, self._arch), call.lent)


def routes_of(call: LayerCall, arch: Architecture) -> Routes | None:
    """A layer's entry in `AllRoutes`."""
    if call.routes is None and arch.experts:
        return jnp.zeros((len(call.inputs.tokens), arch.top_k), jnp.int32)
    return call.routes
