"""The device half of the embedded sampler: three programs of fixed shape over one KV cache.

`prefill` encodes packed prompts into a staging area, `admit` copies a staged prompt into each slot that needs
it, and `decode` extends all slots by a burst of tokens. What each slot holds is known only to the host half.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl.models.moe import route_type
from jaxrl.models.transformer import Params, Rows, Transformer
from jaxrl.parallel.sharding import gathered, spec
from jaxrl.samplers.embedded.choice import choose_tokens

BURST = 32  # most tokens decoded between two looks from the host


@dataclass(frozen=True)
class DecoderSpec:
    slots: int
    longest_prompt: int
    longest_sequence: int  # prompt and response
    prefill_row: int
    rows: int
    context: int
    vocab: int
    stop_tokens: tuple[int, ...]
    share_prefixes: bool = True
    record_routes: bool = False
    shard_weights: bool = False


class Slots(NamedTuple):
    """One entry for each slot."""

    token: Any  # the next input
    position: Any
    remaining: Any  # tokens that it may still generate; 0 for an idle slot
    seed: Any  # two uint32
    temperature: Any
    top_k: Any
    top_p: Any


IDLE = Slots(token=0, position=0, remaining=0, seed=(0, 0), temperature=1.0, top_k=0, top_p=1.0)
SLOT_TYPES = Slots(np.int32, np.int32, np.int32, np.uint32, np.float32, np.int32, np.float32)


class Burst(NamedTuple):
    """[BURST, slots]; each slot's first `counts` entries are real."""

    tokens: Any
    logprobs: Any
    routes: Any
    counts: Any


class Decoder:
    def __init__(self, model: Transformer, decoder_spec: DecoderSpec) -> None:
        self.model, self.spec = model, decoder_spec
        layout = model.layout
        everywhere, cached = layout.sharding(), layout.sharding(*model.family.cache_axes)
        staged = layout.sharding(*model.family.staged_axes)
        # The host counts a prefill's tokens in their natural order; the model may lay them out in another.
        starts = np.arange(decoder_spec.rows)[:, None] * decoder_spec.prefill_row
        self._order = (starts + model.row_order(decoder_spec.prefill_row)).reshape(-1)
        self._places = np.argsort(self._order).astype(np.int32)
        self._unstack = jax.jit(partial(_decoding_weights, model, decoder_spec))
        empty_cache = partial(model.family.empty_cache, decoder_spec.slots, decoder_spec.longest_sequence)
        self._empty_cache = jax.jit(empty_cache, out_shardings=cached)
        self._prefill = jax.jit(partial(_prefill, model, decoder_spec), out_shardings=(staged, everywhere))
        self._admit = jax.jit(partial(_admit, model), donate_argnums=0, out_shardings=cached)
        self._decode = jax.jit(
            partial(_decode, model, decoder_spec), donate_argnums=1, out_shardings=(cached, everywhere)
        )
        self.release()

    @cached_property
    def _layers(self) -> list[jax.Array]:
        """Their numbers. As arguments these let the layers share a kernel, where each constant would compile one."""
        return [self.model.layout.put(np.asarray(i, np.uint32)) for i in range(self.model.arch.layers)]

    def release(self) -> None:
        """Frees the devices' memory for training."""
        self._params: Params | None = None
        self._weights = self._cache = self._staged = None

    def take(self, params: Params) -> None:
        self.release()
        self._params, self._weights, self._cache = params, self._unstack(params, self._layers), self._empty_cache()

    def prefill(self, rows: Rows) -> np.ndarray | None:
        """Returns the prompts' routes, if they are recorded."""
        self._staged = None
        self._staged, routes = self._prefill(self._params, self._put(jax.tree.map(lambda x: x[self._order], rows)))
        return None if routes is None else jax.device_get(routes)[self._places]

    def admit(self, sources: np.ndarray) -> None:
        """`sources` [slots, longest_prompt] gives the staged token to copy to each place; -1 leaves a place alone."""
        sources = np.where(sources >= 0, self._places[sources], sources)
        self._cache = self._admit(self._cache, self._staged, self._put(sources), self._layers)

    def decode(self, slots: Slots, pause_at: int) -> Burst:
        """Decodes until only `pause_at` slots are still running, or the burst is full."""
        pause = self.model.layout.put(np.asarray(pause_at, np.int32))
        self._cache, burst = self._decode(self._weights, self._cache, self._put(slots), pause)
        return jax.device_get(burst)

    def compile(self, params: Params) -> dict[str, Any]:
        return {name: lowered.compile() for name, lowered in self.lower(params).items()}

    def lower(self, params: Params) -> dict[str, Any]:
        """Lowers the three programs from a description of the weights, for devices that need not be present."""
        layout, slots = self.model.layout, self.spec.slots

        def array(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding(*["tokens"][: len(shape)]))

        def placed(name: str, like: Any) -> jax.ShapeDtypeStruct:
            axes = self.model.weights[name].axes[-like.ndim :]
            return like.update(sharding=layout.sharding(*(axes if self.spec.shard_weights else gathered(axes))))

        tokens = array(np.int32, self.spec.rows * self.spec.prefill_row)
        prefill = self._prefill.lower(params, Rows(tokens, tokens, tokens))
        cache = self._empty_cache.lower().out_info
        layers = [array(np.uint32)] * self.model.arch.layers
        unstacked = self._unstack.eval_shape(params, layers)
        weights = {name: jax.tree.map(partial(placed, name), like) for name, like in unstacked.items()}
        sources = array(np.int32, slots, self.spec.longest_prompt)
        admit = self._admit.lower(cache, prefill.out_info[0], sources, layers)
        state = Slots(*(array(kind, slots, *np.shape(idle)) for kind, idle in zip(SLOT_TYPES, IDLE, strict=True)))
        decode = self._decode.lower(weights, cache, state, array(np.int32))
        return {"prefill": prefill, "admit": admit, "decode": decode}

    def _put(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: self.model.layout.put(x, "tokens"), tree)


def _decoding_weights(model: Transformer, decoder_spec: DecoderSpec, params: Params, layers: list[Any]) -> Params:
    """One array for each layer, in the compute type, and whole on each data shard unless asked otherwise."""
    layout, out = model.layout, Params()
    for name, value in params.items():
        weight = model.weights[name]
        axes = weight.axes
        value = jax.device_put(value, jax.memory.Space.Device)
        value = layout.constrain(value if weight.precise or weight.integer else value.astype(layout.dtype), *axes)
        axes = axes if decoder_spec.shard_weights else gathered(axes)
        if axes[0] == "layers":
            out[name] = [layout.constrain(value[i], *axes[1:]) for i in layers[: len(value)]]
        else:
            out[name] = layout.constrain(value, *axes)
    return out


def _prefill(model: Transformer, decoder_spec: DecoderSpec, params: Params, rows: Rows) -> tuple[Any, Any]:
    staged, routes = model.prefill(params, rows)
    return staged, _recorded(model, routes) if decoder_spec.record_routes else None


def _recorded(model: Transformer, routes: Any) -> jax.Array:
    return routes.swapaxes(0, 1).astype(route_type(model.arch.experts))


def _admit(model: Transformer, cache: list[Any], staged: Any, sources: jax.Array, layers: list[Any]) -> list[Any]:
    own = [jax.tree.map(itemgetter(layer), staged) for layer in layers]
    return [model.family.admit(i, old, own[i], sources) for i, old in enumerate(cache)]


def _decode(
    model: Transformer,
    decoder_spec: DecoderSpec,
    weights: Params,
    cache: list[Any],
    slots: Slots,
    pause_at: jax.Array,
) -> tuple[list[Any], Burst]:
    choose = model.layout.per_device(_choose, spec("tokens"), spec("tokens"))

    def unfinished(state: Any) -> jax.Array:
        turn, slots, _, _ = state
        return (turn < BURST) & ((slots.remaining > 0).sum() > pause_at)

    def one_token(state: Any) -> Any:
        turn, slots, cache, burst = state
        running = slots.remaining > 0
        logits, cache, routes = model.decode(weights, cache, slots.token, jnp.where(running, slots.position, 0))
        tokens, logprobs = choose(logits, slots)
        stopped = jnp.isin(tokens, jnp.asarray(decoder_spec.stop_tokens, jnp.int32))
        remaining = jnp.where(running & ~stopped, slots.remaining - 1, 0)
        burst = Burst(
            burst.tokens.at[turn].set(tokens),
            burst.logprobs.at[turn].set(logprobs),
            burst.routes.at[turn].set(_recorded(model, routes)) if decoder_spec.record_routes else None,
            burst.counts + running,
        )
        return turn + 1, slots._replace(token=tokens, position=slots.position + 1, remaining=remaining), cache, burst

    shape = (BURST, decoder_spec.slots)
    arch = model.arch
    routes = (
        jnp.zeros((*shape, arch.layers, arch.top_k), route_type(arch.experts)) if decoder_spec.record_routes else None
    )
    burst = Burst(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32), routes, jnp.zeros(shape[1], jnp.int32))
    return lax.while_loop(unfinished, one_token, (0, slots, cache, burst))[2:]


def _choose(logits: jax.Array, slots: Slots) -> tuple[jax.Array, jax.Array]:
    keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.seed, impl="threefry2x32"), slots.position)
    return choose_tokens(logits, keys, slots.temperature, slots.top_k, slots.top_p)
