"""An iteration of learning, split over devices by rollout: `prepare` once, then `update` repeatedly."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, UInt8

from jaxrl.appo_config import LearnerConfig
from jaxrl.control import objective
from jaxrl.control.network import Network, Policy, space_to_depth
from jaxrl.control.normaliser import Normaliser
from jaxrl.control.objective import Targets
from jaxrl.control.rollouts import Rollout
from jaxrl.control.update import ON_ONE_CORE, ThreadedUpdate, last_values, update
from jaxrl.errors import UserError
from jaxrl.learner.optimizer import TrainState, learning_rate
from jaxrl.telemetry.metrics import Metrics

Tree = TypeVar("Tree")
Total = TypeVar("Total")


class State(NamedTuple):
    """All the arrays that training changes."""

    trained: TrainState
    inputs: Normaliser
    returns: Normaliser

    @staticmethod
    def start(network: Network) -> "State":
        params, inputs = network.start()
        return State(TrainState(params, optax.scale_by_adam().init(params)), inputs, Normaliser.start())

    @property
    def policy(self) -> Policy:
        return Policy(self.trained.params, self.inputs)

    @property
    def normalisers(self) -> dict[str, dict[str, Array]]:
        """Both normalisers, as a checkpoint stores them."""
        return {"inputs": self.inputs._asdict(), "returns": self.returns._asdict()}


def data_mesh(appo: LearnerConfig) -> Mesh:
    """Returns the devices that split each mini-batch between them."""
    devices = jax.local_devices()
    count = appo.devices or len(devices)
    rollouts = appo.batch_size // appo.rollout
    if count > len(devices):
        raise UserError(f"appo.devices is {count}, but this machine has {len(devices)}.")
    if rollouts % count:
        raise UserError(
            f"{count} devices cannot share a mini-batch of {rollouts} rollouts. Change appo.batch_size or appo.devices."
        )
    return Mesh(np.array(devices[:count]), ("data",), axis_types=(AxisType.Auto,))


class Learner:
    """Holds the state and trains it. Any thread may call `decide`, which sees the latest finished update's weights."""

    def __init__(self, network: Network, mesh: Mesh, state: State, updates: int) -> None:
        appo = network.config.appo
        replicated = NamedSharding(mesh, P())
        self._config = network.config
        self._device = mesh.devices.flat[0]  # which decides for the actors
        self._by_rollout = NamedSharding(mesh, P(None, "data"))
        on_cpu = self._device.platform == "cpu"
        on_one_cpu = on_cpu and mesh.size == 1
        acting = replace(network, image_by_image=on_cpu)
        learning = replace(network, image_by_image=on_one_cpu)
        # A CPU is fastest on one rollout at a time, whose frames stay in its cache.
        pieces = appo.batch_size // appo.rollout // mesh.size if on_cpu else 1
        self._prepare = jax.jit(partial(prepare, learning, pieces), out_shardings=(replicated, self._by_rollout))
        self._update = (
            ThreadedUpdate(learning) if on_one_cpu else jax.jit(partial(update, learning), out_shardings=replicated)
        )
        self._decide = jax.jit(acting.decide, compiler_options=ON_ONE_CORE if on_cpu else None)
        self.memory_size = network.memory_size
        self.state: State = jax.device_put(state, replicated)
        self.updates = updates
        self._publish()

    def decide(
        self, stacks: UInt8[np.ndarray, "games depth 84 84"], memory: Float[np.ndarray, "games memory"]
    ) -> tuple[Float[np.ndarray, "games actions"], Float[np.ndarray, " games"], Float[np.ndarray, "games memory"], int]:
        """Returns every action's log-probability, the values, the next memory, and the version of the weights."""
        policy, version = self._published
        logprobs, values, memory = jax.device_get(self._decide(policy, stacks, memory))
        return logprobs, values, memory, version

    def learn(self, batch: Rollout, decisions: int) -> Metrics:
        """Trains on an iteration's rollouts, whose leading axes are [mini-batches, rollouts].

        The schedule follows the `decisions` trained on so far, so a resume may change the size of a batch.
        """
        config = self._config
        appo = config.appo
        lag = self.updates - batch.versions
        valid = lag < appo.max_policy_lag
        batch, valid_on_devices = jax.device_put((batch, valid), self._by_rollout)
        self.state, targets = self._prepare(self.state, batch, valid_on_devices)

        schedule_length = max(1, config.steps // appo.batch_size) * appo.epochs
        first_position = decisions // appo.batch_size * appo.epochs + 1
        updates = []
        for position, mini_batch in enumerate([*range(appo.mini_batches)] * appo.epochs, first_position):
            scheduled = learning_rate(config.optimizer, min(position, schedule_length), schedule_length)
            rate = scheduled * float(valid.mean())
            trained, figures = self._update(self.state.trained, self.state.inputs, batch, targets, mini_batch, rate)
            updates.append(jax.device_get(figures) | {"learning_rate": rate})  # waits, so that actors get their turn
            self.state = self.state._replace(trained=trained)
            self.updates += 1
            self._publish()
        return {
            **{name: float(np.mean([figures[name] for figures in updates])) for name in updates[0]},
            "skipped_updates": sum(not np.isfinite(figures["grad_norm"]) for figures in updates),
            "policy_lag/mean": float(lag.mean()),
            "policy_lag/max": int(lag.max()),
            "policy_lag/masked": float(1 - valid.mean()),
            "updates": self.updates,
        }

    def _publish(self) -> None:
        # One assignment, so that no thread sees the weights of one update with the number of another.
        self._published = (jax.device_put(self.state.policy, self._device), self.updates)


def prepare(
    network: Network, pieces: int, state: State, batch: Rollout, valid: Bool[Array, "mini_batches games time"]
) -> tuple[State, Targets]:
    """Updates the normalisers, and works out GAE for the whole iteration."""
    appo = network.config.appo
    if appo.normalise_inputs:
        state = state._replace(inputs=_with_observations(state.inputs, batch, pieces))
    if appo.advantage == "vtrace":
        placeholder = batch.values  # `update` works V-trace out, from the current weights
        return state, Targets(placeholder, placeholder, valid)
    following = jax.lax.map(partial(last_values, network, state.policy), batch)
    targets, returns = objective.gae_targets(batch, following, valid, state.returns, appo)
    return state._replace(returns=returns), targets


def _with_observations(inputs: Normaliser, batch: Rollout, pieces: int) -> Normaliser:
    """Adds an iteration's observations to the normaliser without building them.

    A frame counts towards a place in the stack once for each observation that has it there.
    """
    # Measured from near their mean, the squares lose no precision.
    centre = (batch.frames[0, :, 0] / 255).mean(0)

    def sums(piece: tuple[Array, Array]) -> tuple[Array, ...]:
        frames, stacks = piece
        centred = frames / 255 - centre
        uses = jax.nn.one_hot(stacks, frames.shape[1]).sum(1)  # [games, depth, stored]
        return tuple(jnp.einsum("gds,gsyx->dyx", uses, x, precision="highest") for x in (centred, centred**2))

    count = batch.stacks[..., 0].size
    mini_batches = (batch.frames, batch.stacks)
    totals = _sum_over(lambda mini_batch: _sum_over(sums, _split(mini_batch, pieces)), mini_batches)
    mean, mean_square = (total / count for total in totals)
    mean, variance = space_to_depth(jnp.stack([mean + centre, jnp.maximum(mean_square - mean**2, 0)]))
    return inputs.including(mean, variance, count)


def _split(tree: Tree, pieces: int) -> Tree:
    """Turns [rollouts, ...] into [pieces, rollouts / pieces, ...], leaving each device its own rollouts."""
    return jax.tree.map(lambda x: x.reshape(len(x) // pieces, pieces, *x.shape[1:]).swapaxes(0, 1), tree)


def _sum_over(function: Callable[[Tree], Total], pieces: Tree) -> Total:
    """Sums `function` over the leading axis of `pieces`, one piece at a time."""
    first = jax.tree.map(lambda x: x[0], pieces)
    zeros = optax.tree.zeros_like(jax.eval_shape(function, first))
    total, _ = jax.lax.scan(lambda total, piece: (optax.tree.add(total, function(piece)), None), zeros, pieces)
    return total
