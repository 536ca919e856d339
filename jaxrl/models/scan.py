"""Runs the layers in training: one scan for each stage, with each layer rematerialised on its own.

A scan takes whole stacks, so nothing is copied out of them. `gradient_sums.py` says where their gradients go.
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
from jaxrl.models.gradient_sums import Slots, Summed, close_slots, use_layer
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


class _Scanned(NamedTuple):
    """What a scan slices for each layer of a stack."""

    weights: Params
    place: Array  # in the stack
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
        self._summed = {name: weight for name, weight in params.items() if isinstance(weight, Summed)}
        self._params = params | {name: weight.value for name, weight in self._summed.items()}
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

        def period(carry: tuple[Residual, Slots], layers: list[_Scanned]) -> tuple[tuple[Residual, Slots], list[_Made]]:
            x, slots = carry
            all_made = []
            for stack, layer in zip(stacks, layers, strict=True):
                own_slots = {name: slot for name, slot in slots.items() if name in stack.weights}
                x, own_slots, made = rematerialised(partial(self._run_layer, stack, dtype))(x, own_slots, layer)
                slots = slots | own_slots
                all_made.append(made)
            return (x, slots), all_made

        summed = {name: self._summed[name] for stack in stacks for name in stack.weights if name in self._summed}
        slots = {name: weight.slot for name, weight in summed.items()}
        (x, slots), made = lax.scan(period, (x, slots), [self._scanned(stack) for stack in stacks])
        return close_slots(x, slots, {name: weight.total for name, weight in summed.items()}), made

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
        numbers = jnp.arange(self._arch.layers)[own]
        return _Scanned(weights, jnp.arange(len(numbers)), places, numbers, layer_inputs, replayed)

    def _run_layer(
        self, stack: Stack, dtype: np.dtype, x: Residual, slots: Slots, layer: _Scanned
    ) -> tuple[Residual, Slots, _Made]:
        layout = self._inputs.layout
        looked_up = {name: layer_of(self._params[stack.prefix + name], place) for name, place in layer.places.items()}
        weights = layer.weights | looked_up
        slots = dict(slots)
        for name, slot in stack.own(slots).items():
            value = weights[name]
            is_narrowed = value.ndim > 1 and not stack.weights[stack.prefix + name].precise
            used_as = np.dtype(layout.stack_dtype) if is_narrowed else value.dtype
            place = layer.places.get(name, layer.place)
            weights[name], slots[stack.prefix + name] = use_layer(layout.platform, used_as, value, slot, place)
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
        return output.astype(x.dtype), slots, _Made(routes_of(call, self._arch), call.lent)


def routes_of(call: LayerCall, arch: Architecture) -> Routes | None:
    """A layer's entry in `AllRoutes`."""
    if call.routes is None and arch.experts:
        return jnp.zeros((len(call.inputs.tokens), arch.top_k), jnp.int32)
    return call.routes
