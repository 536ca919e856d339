"""The two jitted steps of an iteration, split over devices by rollout: `prepare` once, then `update` repeatedly."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrl.appo_config import AppoConfig
from jaxrl.control import objective
from jaxrl.control.network import Network, Policy, cells
from jaxrl.control.normaliser import Normaliser
from jaxrl.control.objective import Targets
from jaxrl.control.rollouts import Rollout
from jaxrl.errors import UserError
from jaxrl.learner.optimizer import TrainState, apply_gradients, learning_rate


class State(NamedTuple):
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


def data_mesh(config: AppoConfig) -> Mesh:
    appo, devices = config.appo, jax.local_devices()
    count, rollouts = appo.devices or len(devices), appo.batch_size // appo.rollout
    if count > len(devices):
        raise UserError(f"appo.devices is {count}, but this machine has {len(devices)}.")
    if rollouts % count:
        raise UserError(
            f"{count} devices cannot share a mini-batch of {rollouts} rollouts. Change appo.batch_size or appo.devices."
        )
    return Mesh(np.array(devices[:count]), ("data",), axis_types=(AxisType.Auto,))


class Learner:
    """`decide` may be called from any thread, and sees the weights of the latest finished update."""

    def __init__(self, network: Network, mesh: Mesh, state: State, updates: int) -> None:
        self._config, self._device = network.config, mesh.devices.flat[0]
        appo, whole = network.config.appo, NamedSharding(mesh, P())
        self._by_rollout = NamedSharding(mesh, P(None, "data"))
        # A CPU is fastest on one rollout at a time, whose activations stay in its cache.
        pieces = appo.batch_size // appo.rollout // mesh.size if self._device.platform == "cpu" else 1
        self._prepare = jax.jit(partial(prepare, network, pieces), out_shardings=(whole, self._by_rollout))
        self._update = jax.jit(partial(update, network, pieces), out_shardings=whole)
        self._decide = jax.jit(network.decide)
        self.state, self.updates = jax.device_put(state, whole), updates
        self._publish()

    def decide(self, stacks: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        policy, version = self._published
        logprobs, values, memory = jax.device_get(self._decide(policy, stacks, memory))
        return logprobs, values, memory, version

    def learn(self, batch: Rollout, decisions: int) -> dict[str, Any]:
        """The schedule follows the `decisions` trained on so far, so a resume may change the size of a batch."""
        config, appo, lag = self._config, self._config.appo, self.updates - batch.versions
        valid, lines = lag < appo.max_policy_lag, []
        batch, on_devices = jax.device_put((batch, valid), self._by_rollout)
        self.state, targets = self._prepare(self.state, batch, on_devices)
        total = max(1, config.steps // appo.batch_size) * appo.epochs
        first = decisions // appo.batch_size * appo.epochs + 1
        for place, mini_batch in enumerate([*range(appo.mini_batches)] * appo.epochs, first):
            rate = learning_rate(config.optimizer, min(place, total), total) * float(valid.mean())
            trained, line = self._update(self.state, batch, targets, mini_batch, rate)
            lines.append(jax.device_get(line) | {"learning_rate": rate})  # waits, so that actors get their turn
            self.state, self.updates = self.state._replace(trained=trained), self.updates + 1
            self._publish()
        metrics = {name: float(np.mean([line[name] for line in lines])) for name in lines[0]}
        metrics["skipped_updates"] = sum(not np.isfinite(line["grad_norm"]) for line in lines)
        metrics |= {"policy_lag/mean": float(lag.mean()), "policy_lag/max": int(lag.max())}
        return metrics | {"policy_lag/masked": float(1 - valid.mean()), "updates": self.updates}

    def _publish(self) -> None:
        self._published = jax.device_put(self.state.policy, self._device), self.updates


def prepare(network: Network, pieces: int, state: State, batch: Rollout, valid: jax.Array) -> tuple[State, Targets]:
    """Updates the normalisers, and works out GAE for the whole iteration."""
    appo = network.config.appo
    if appo.normalise_inputs:
        state = state._replace(inputs=_observe(state.inputs, batch, pieces))
    if appo.advantage == "vtrace":
        return state, Targets(batch.values, batch.values, valid)  # `update` works them out
    last_values = jax.lax.map(partial(_last_values, network, state.policy), batch)
    targets, returns = objective.gae_targets(batch, last_values, valid, state.returns, appo)
    return state._replace(returns=returns), targets


def update(
    network: Network, pieces: int, state: State, batch: Rollout, targets: Targets, index: jax.Array, rate: jax.Array
) -> tuple[TrainState, dict[str, jax.Array]]:
    """One optimiser update on mini-batch `index`."""
    config, params = network.config, state.trained.params
    batch, targets = jax.tree.map(lambda x: x[index], (batch, targets))

    def outputs(params: Any, piece: Rollout) -> tuple[jax.Array, jax.Array]:
        stacks = jax.vmap(lambda frames, stacks: frames[stacks[:-1]])(piece.frames, piece.stacks)
        return network.unroll(Policy(params, state.inputs), stacks, piece.memories[:, 0], piece.ended)[:2]

    def loss(params: Any, piece: tuple[Rollout, Targets]) -> tuple[jax.Array, dict[str, jax.Array]]:
        return objective.loss_sums(*piece, *outputs(params, piece[0]), config.appo)

    if config.appo.advantage == "vtrace":
        logits, values = _join(jax.lax.map(partial(outputs, params), _split(batch, pieces)))
        last_values = _last_values(network, state.policy, batch)
        targets = objective.vtrace_targets(batch, logits, values, last_values, targets.valid, config.appo.gamma)
    count = targets.valid.sum()
    sums = _sum(partial(jax.grad(loss, has_aux=True), params), _split((batch, objective.standardise(targets)), pieces))
    grads, metrics = jax.tree.map(lambda x: x / jnp.maximum(count, 1), sums)
    trained, norm = apply_gradients(
        state.trained, grads, rate, config.optimizer, count > 0, decayed=lambda name: name.endswith("weight")
    )
    return trained, metrics | {"grad_norm": norm}


def _last_values(network: Network, policy: Policy, batch: Rollout) -> jax.Array:
    stacks = jax.vmap(lambda frames, stacks: frames[stacks[-1]])(batch.frames, batch.stacks)
    return network.decide(policy, stacks, batch.memories[:, 1])[1]


def _observe(inputs: Normaliser, batch: Rollout, pieces: int) -> Normaliser:
    """Takes in all observations without building them: a frame counts once for each stack that has it in a place."""
    # Measured from near their mean, the squares lose no precision.
    centre = (batch.frames[0, :, 0] / 255).mean(0)

    def sums(piece: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        frames = piece[0] / 255 - centre
        counts = jax.nn.one_hot(piece[1], frames.shape[1]).sum(1)
        return tuple(jnp.einsum("gcf,gfyx->cyx", counts, x, precision="highest") for x in (frames, frames**2))

    count = batch.stacks[..., 0].size
    totals = _sum(lambda mini_batch: _sum(sums, _split(mini_batch, pieces)), (batch.frames, batch.stacks))
    mean, square = (total / count for total in totals)
    mean, variance = cells(jnp.stack([mean + centre, jnp.maximum(square - mean**2, 0)]))
    return inputs.including(mean, variance, count)


def _split(tree: Any, pieces: int) -> Any:
    """[rollouts, ...] to [pieces, rollouts / pieces, ...], leaving each device its own rollouts."""
    return jax.tree.map(lambda x: x.reshape(len(x) // pieces, pieces, *x.shape[1:]).swapaxes(0, 1), tree)


def _join(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), tree)


def _sum(function: Callable[[Any], Any], pieces: Any) -> Any:
    zeros = optax.tree.zeros_like(jax.eval_shape(function, jax.tree.map(lambda x: x[0], pieces)))
    return jax.lax.scan(lambda total, piece: (optax.tree.add(total, function(piece)), None), zeros, pieces)[0]
