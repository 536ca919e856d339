"""One optimiser update on a mini-batch: as a single program, or on a CPU as pieces that threads work through."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import pairwise
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxrl.control import objective
from jaxrl.control.actor import count_cores
from jaxrl.control.network import Network, Params, Policy
from jaxrl.control.normaliser import Normaliser
from jaxrl.control.objective import Targets
from jaxrl.control.rollouts import Rollout
from jaxrl.learner.optimizer import TrainState, apply_gradients

Figures = dict[str, Float[Array, ""]]
Sums = tuple[Params, Figures]  # the gradient and the loss's parts, summed over valid decisions
Result = TypeVar("Result")

# For programs that run side by side. One image's loops are too short to share between cores.
ON_ONE_CORE = {"xla_cpu_multi_thread_eigen": False, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_PIECES_PER_CORE = 4  # so that a thread that shares its core with an actor can take fewer


def update(
    network: Network,
    trained: TrainState,
    inputs: Normaliser,
    batch: Rollout,
    targets: Targets,
    index: Int[Array, ""],
    rate: Float[Array, ""],
) -> tuple[TrainState, Figures]:
    """Makes one optimiser update on mini-batch `index`."""
    policy = Policy(trained.params, inputs)
    batch, targets = jax.tree.map(lambda x: x[index], (batch, targets))
    if network.config.appo.advantage == "vtrace":
        targets = _vtrace_targets(network, policy, batch, targets)
    sums = _gradient_sums(network, policy, batch, objective.standardise(targets))
    return _apply(network, trained, [sums], targets.valid, rate)


class ThreadedUpdate:
    """`update` for one CPU device. Each core has a thread, which takes a few whole rollouts at a time.

    The pieces are added in a fixed order, so the result does not depend on which thread took which.
    """

    def __init__(self, network: Network) -> None:
        appo = network.config.appo
        rollouts = appo.batch_size // appo.rollout
        cores = count_cores()
        pieces = min(rollouts, _PIECES_PER_CORE * cores)
        self._pieces = [slice(*ends) for ends in pairwise(rollouts * i // pieces for i in range(pieces + 1))]
        self._threads = ThreadPoolExecutor(cores, "learner")
        self._uses_vtrace = appo.advantage == "vtrace"
        self._vtrace_targets = jax.jit(partial(_vtrace_targets, network), compiler_options=ON_ONE_CORE)
        self._gradient_sums = jax.jit(partial(_gradient_sums, network), compiler_options=ON_ONE_CORE)
        self._standardise = jax.jit(objective.standardise)
        self._apply = jax.jit(partial(_apply, network))

    def __call__(
        self, trained: TrainState, inputs: Normaliser, batch: Rollout, targets: Targets, index: int, rate: float
    ) -> tuple[TrainState, Figures]:
        policy = Policy(trained.params, inputs)
        batch, targets = jax.tree.map(lambda x: np.asarray(x)[index], (batch, targets))  # views, not copies
        if self._uses_vtrace:
            pieces = self._map(self._vtrace_targets, policy, batch, targets)
            targets = jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces)
        targets = jax.device_get(self._standardise(targets))
        sums = self._map(self._gradient_sums, policy, batch, targets)
        updated: tuple[TrainState, Figures] = self._apply(trained, sums, targets.valid, rate)
        return updated

    def _map(
        self, function: Callable[[Policy, Rollout, Targets], Result], policy: Policy, batch: Rollout, targets: Targets
    ) -> list[Result]:
        def run(rows: slice) -> Result:
            result: Result = jax.block_until_ready(function(policy, *jax.tree.map(lambda x: x[rows], (batch, targets))))
            return result

        return list(self._threads.map(run, self._pieces))


def last_values(network: Network, policy: Policy, batch: Rollout) -> Float[Array, " games"]:
    """Returns the value of the observation that follows each rollout's last decision."""
    stacks = jax.vmap(lambda frames, stacks: frames[stacks[-1]])(batch.frames, batch.stacks)
    _, values, _ = network.decide(policy, stacks, batch.memories[:, 1])
    return values


def _outputs(
    network: Network, policy: Policy, batch: Rollout
) -> tuple[Float[Array, "games time actions"], Float[Array, "games time"]]:
    """Returns the logits and the values."""
    stacks = jax.vmap(lambda frames, stacks: frames[stacks[:-1]])(batch.frames, batch.stacks)
    logits, values, _ = network.unroll(policy, stacks, batch.memories[:, 0], batch.ended)
    return logits, values


def _vtrace_targets(network: Network, policy: Policy, batch: Rollout, targets: Targets) -> Targets:
    logits, values = _outputs(network, policy, batch)
    following = last_values(network, policy, batch)
    return objective.vtrace_targets(batch, logits, values, following, targets.valid, network.config.appo.gamma)


def _gradient_sums(network: Network, policy: Policy, batch: Rollout, targets: Targets) -> Sums:
    def loss(params: Params) -> tuple[Float[Array, ""], Figures]:
        logits, values = _outputs(network, policy._replace(params=params), batch)
        return objective.loss_sums(batch, targets, logits, values, network.config.appo)

    sums: Sums = jax.grad(loss, has_aux=True)(policy.params)
    return sums


def _apply(
    network: Network, trained: TrainState, pieces: list[Sums], valid: Bool[Array, "games time"], rate: Float[Array, ""]
) -> tuple[TrainState, Figures]:
    """Applies the mean gradient of the valid decisions."""
    count = valid.sum()
    grads, figures = jax.tree.map(lambda x: x / jnp.maximum(count, 1), reduce(optax.tree.add, pieces))
    trained, norm = apply_gradients(
        trained, grads, rate, network.config.optimizer, count > 0, decayed=lambda name: name.endswith("weight")
    )
    return trained, figures | {"grad_norm": norm}
