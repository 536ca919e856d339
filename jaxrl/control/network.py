"""Three convolutions and a dense layer, an optional GRU, and linear heads for the policy and the value.

`memory` is the GRU's hidden state. Without a GRU its size is 0.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Shaped, UInt8

from jaxrl.appo_config import AppoConfig
from jaxrl.control.normaliser import Normaliser
from jaxrl.kernels.convolution import as_taps, convolve, convolve_image, unfused

Params = dict[str, Array]

_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 1}  # after `space_to_depth`


class Policy(NamedTuple):
    """All that a decision depends on besides the observation and the memory."""

    params: Params
    inputs: Normaliser  # of pixels over 255, laid out as `space_to_depth` gives them


def space_to_depth(stacks: Shaped[Array, "stacks depth 84 84"]) -> Shaped[Array, "stacks 21 21 16*depth"]:
    """Moves each 4 x 4 patch into the channels. An 8 x 8 kernel of stride 4 is then a 2 x 2 one of stride 1."""
    count, depth = stacks.shape[:2]
    return stacks.reshape(count, depth, 21, 4, 21, 4).transpose(0, 2, 4, 1, 3, 5).reshape(count, 21, 21, -1)


@dataclass(frozen=True, eq=False)
class Network:
    """The architecture for a game with this many actions. It holds no weights."""

    config: AppoConfig
    actions: int
    image_by_image: bool = False  # the same maths in the order that one CPU core is fastest at

    @property
    def memory_size(self) -> int:
        return self.config.network.width if self.config.network.core == "gru" else 0

    def start(self) -> Policy:
        """Returns an untrained policy: orthogonal weights of gain 1, and biases of 0."""
        width = self.config.network.width
        channels = self.config.env.frame_stack * 16
        shapes = {
            "conv1": (2, 2, channels, 32),
            "conv2": (4, 4, 32, 64),
            "conv3": (3, 3, 64, 64),
            "dense": (7 * 7 * 64, width),
            "policy": (width, self.actions),
            "value": (width, 1),
        }
        if self.memory_size:
            shapes |= {"gru_input": (width, 3 * width), "gru_memory": (width, 3 * width)}
        key = jax.random.key(self.config.seed)
        params = {}
        for number, (name, shape) in enumerate(shapes.items()):
            params[f"{name}.weight"] = jax.nn.initializers.orthogonal()(jax.random.fold_in(key, number), shape)
            params[f"{name}.bias"] = jnp.zeros(shape[-1])
        return Policy(params, Normaliser.start(21, 21, channels))

    def unroll(
        self,
        policy: Policy,
        stacks: UInt8[Array, "games time depth 84 84"],
        memory: Float[Array, "games memory"],
        ended: Bool[Array, "games time"],
    ) -> tuple[Float[Array, "games time actions"], Float[Array, "games time"], Float[Array, "games memory"]]:
        """Returns the logits, the values and the last memory, which is cleared after each decision that `ended`."""
        games, time = stacks.shape[:2]
        features = self._encode(policy, stacks.reshape(games * time, *stacks.shape[2:])).reshape(games, time, -1)
        if self.memory_size:
            features, memory = _gru(policy.params, features, memory, ended)
        logits = _linear(policy.params, "policy", features)
        values = _linear(policy.params, "value", features)[..., 0]
        return logits, values, memory

    def decide(
        self, policy: Policy, stacks: UInt8[Array, "games depth 84 84"], memory: Float[Array, "games memory"]
    ) -> tuple[Float[Array, "games actions"], Float[Array, " games"], Float[Array, "games memory"]]:
        """Runs one decision. Returns the log-probability of every action, the values, and the next memory."""
        logits, values, memory = self.unroll(policy, stacks[:, None], memory, jnp.zeros((len(stacks), 1), bool))
        return jax.nn.log_softmax(logits[:, 0]), values[:, 0], memory

    def _encode(self, policy: Policy, stacks: UInt8[Array, "stacks depth 84 84"]) -> Float[Array, "stacks width"]:
        params = {name: weight.astype(self.config.network.dtype) for name, weight in policy.params.items()}
        convolutions = self._convolve_each if self.image_by_image else self._convolve_all
        x = convolutions(Policy(params, policy.inputs), stacks)
        return self._activate(_linear(params, "dense", x.reshape(len(x), -1))).astype(jnp.float32)

    def _convolve_all(
        self, policy: Policy, stacks: UInt8[Array, "stacks depth 84 84"]
    ) -> Float[Array, "stacks 7 7 64"]:
        x = self._normalise(policy.inputs, space_to_depth(stacks))
        for name, stride in _STRIDES.items():
            x = self._activate(convolve(x, policy.params[f"{name}.weight"], stride) + policy.params[f"{name}.bias"])
        return x

    def _convolve_each(
        self, policy: Policy, stacks: UInt8[Array, "stacks depth 84 84"]
    ) -> Float[Array, "stacks 7 7 64"]:
        """Takes one stack at a time through all three layers, so that it stays in the core's cache.

        The backward pass normalises the pixels again, which is quicker than reading them from memory as floats.
        """
        kernels = {name: as_taps(policy.params[f"{name}.weight"], stride) for name, stride in _STRIDES.items()}

        def layers(stack: UInt8[Array, "depth 84 84"]) -> Float[Array, "7 7 64"]:
            x = self._normalise(policy.inputs, checkpoint_name(_space_to_depth_by_words(stack), "kept"))
            for name, stride in _STRIDES.items():
                x = self._activate(convolve_image(x, kernels[name], stride) + policy.params[f"{name}.bias"])
            return x

        kept = jax.checkpoint_policies.save_only_these_names("kept")
        features: Array = jax.lax.map(jax.checkpoint(layers, prevent_cse=False, policy=kept), stacks)
        return features

    def _normalise(self, inputs: Normaliser, pixels: UInt8[Array, " *shape"]) -> Float[Array, " *shape"]:
        x = pixels * np.float32(1 / 255)
        if self.config.appo.normalise_inputs:
            x = inputs.apply(x)
        return x.astype(self.config.network.dtype)

    def _activate(self, x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
        return _activation(self.config.network.activation, x)


def _space_to_depth_by_words(stack: UInt8[Array, "depth 84 84"]) -> UInt8[Array, "21 21 16*depth"]:
    """`space_to_depth` for one stack. It moves a patch's row of 4 pixels as one word, where XLA would move 4 bytes."""
    words = jax.lax.bitcast_convert_type(stack.reshape(-1, 21, 4, 21, 4), jnp.uint32)
    words = unfused(lambda x: x.transpose(1, 3, 0, 2), words)
    return unfused(lambda x: jax.lax.bitcast_convert_type(x, jnp.uint8), words).reshape(21, 21, -1)


def _gru(
    params: Params,
    features: Float[Array, "games time width"],
    memory: Float[Array, "games width"],
    ended: Bool[Array, "games time"],
) -> tuple[Float[Array, "games time width"], Float[Array, "games width"]]:
    """Returns the GRU's output at each decision, and its memory after the last."""

    def cell(memory: Array, decision: tuple[Array, Array]) -> tuple[Array, Array]:
        from_input, episode_ended = decision
        input_reset, input_keep, input_new = jnp.split(from_input, 3, -1)
        memory_reset, memory_keep, memory_new = jnp.split(_linear(params, "gru_memory", memory), 3, -1)
        reset = jax.nn.sigmoid(input_reset + memory_reset)
        keep = jax.nn.sigmoid(input_keep + memory_keep)
        output = keep * memory + (1 - keep) * jnp.tanh(input_new + reset * memory_new)
        return jnp.where(episode_ended[:, None], 0, output), output

    from_inputs = _linear(params, "gru_input", features)
    memory, outputs = jax.lax.scan(cell, memory, (from_inputs.swapaxes(0, 1), ended.T))
    return outputs.swapaxes(0, 1), memory


def _linear(params: Params, name: str, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _activation(name: str, x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """ELU or ReLU."""
    return jnp.where(x > 0, x, jnp.exp(jnp.minimum(x, 0)) - 1) if name == "elu" else jnp.maximum(x, 0)


@_activation.defjvp
def _activation_jvp(name: str, inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Takes the slope from the output, which the next layer's gradient needs anyway. So nothing else is kept."""
    y = checkpoint_name(_activation(name, *inputs), "kept")
    slope = jnp.minimum(y + 1, 1) if name == "elu" else (y > 0).astype(y.dtype)
    return y, tangents[0] * slope
