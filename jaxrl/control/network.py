"""Three convolutions and a dense layer, an optional GRU, and linear heads for the policy and the value.

`memory` is the GRU's hidden state. Without a GRU its size is 0.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped, UInt8

from jaxrl.appo_config import AppoConfig
from jaxrl.control.normaliser import Normaliser
from jaxrl.kernels.convolution import convolve, convolve_by_matmul

Params = dict[str, Array]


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
        dtype = jnp.dtype(self.config.network.dtype)
        x = space_to_depth(stacks) * np.float32(1 / 255)
        if self.config.appo.normalise_inputs:
            x = policy.inputs.apply(x)
        x = x.astype(dtype)
        params = {name: weight.astype(dtype) for name, weight in policy.params.items()}
        convolution = convolve_by_matmul if jax.default_backend() == "cpu" else convolve
        activate = _elu if self.config.network.activation == "elu" else jax.nn.relu
        for name, stride in (("conv1", 1), ("conv2", 2), ("conv3", 1)):
            x = activate(convolution(x, params[f"{name}.weight"], stride) + params[f"{name}.bias"])
        return activate(_linear(params, "dense", x.reshape(len(x), -1))).astype(jnp.float32)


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


@jax.custom_jvp
def _elu(x: Float[Array, " *shape"]) -> Float[Array, " *shape"]:
    """ELU, with its slope taken from its output: the backward pass keeps one array where `jax.nn.elu` keeps three."""
    return jnp.where(x > 0, x, jnp.exp(jnp.minimum(x, 0)) - 1)


_elu.defjvps(lambda tangent, y, _: tangent * jnp.minimum(y + 1, 1))
