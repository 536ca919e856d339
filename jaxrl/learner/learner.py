"""Holds the training state on the devices, and runs a step's updates."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxrl.config import Config
from jaxrl.learner import advantages
from jaxrl.learner.auxiliary import AuxiliaryModels, AuxiliaryParams
from jaxrl.learner.host_rows import to_devices
from jaxrl.learner.loss import Metrics
from jaxrl.learner.optimizer import TrainState
from jaxrl.learner.packing import Batch
from jaxrl.learner.settings import StepSettings
from jaxrl.learner.step import batch_logprobs, batch_values, jit_train_step
from jaxrl.models.transformer import Params, Transformer

# In `logprob_gaps` no token counts for more, or the few that a near tie sends to other experts would decide the mean.
LARGEST_GAP = 1.0


class Learner:
    """Trains the policy, and the critic if there is one. For each step, `stage` every mini-batch and then `update`.

    Every mini-batch is padded to `capacity` micro-batches, so that each program compiles once. Should one need more,
    as a batch of conversations that their template splits can, the capacity doubles and the programs compile again.
    """

    def __init__(
        self,
        model: Transformer,
        config: Config,
        capacity: int,
        state: TrainState,
        frozen: Params,
        auxiliary_params: AuxiliaryParams,
    ) -> None:
        self.model = model
        self.capacity = capacity
        self.state = state
        self.frozen = frozen
        self.auxiliary_params = auxiliary_params
        self._staged: list[Batch[Array]] = []
        self._kinds_staged: set[bool] = set()  # on policy, and off
        self._device_shardings: PyTree[jax.sharding.Sharding] | None = None  # to go back to, while offloaded

        settings = StepSettings.of(config)
        auxiliary = AuxiliaryModels.of(model, config)
        self._settings = settings
        self.train_step = jit_train_step(model, auxiliary, settings)
        jit_per_token = partial(jax.jit, out_shardings=model.layout.sharding(None, "tokens"))
        self._policy_logprobs = jit_per_token(partial(batch_logprobs, model, settings.temperature))
        if auxiliary.reference:
            # The reference replays the policy's routes, so that the KL starts at 0.
            self._reference_logprobs = jit_per_token(partial(batch_logprobs, auxiliary.reference, settings.temperature))
        if auxiliary.teacher:
            # A teacher has experts of its own.
            self._teacher_logprobs = jit_per_token(
                partial(batch_logprobs, auxiliary.teacher, settings.temperature, replay_routes=False)
            )
        if auxiliary.critic:
            self._values = jit_per_token(partial(batch_values, auxiliary.critic))
        self._summed_losses = jax.jit(_summed_losses, out_shardings=model.layout.sharding())
        self._advantages = jit_per_token(partial(advantages.per_token, settings))
        self._rejected = jax.jit(partial(advantages.rejected_tokens, settings), out_shardings=model.layout.sharding())

    @property
    def policy(self) -> Params:
        """All the policy's weights, trained and frozen."""
        return self.state.params | self.frozen

    def offload(self) -> None:
        """Moves everything to host memory until it is next needed, leaving the devices to colocated servers."""
        if self._device_shardings is None:
            shardings = jax.tree.map(lambda array: array.sharding, (self.state, self.frozen, self.auxiliary_params))
            self._device_shardings = shardings
            self._move(jax.tree.map(lambda sharding: sharding.with_memory_kind("pinned_host"), shardings))

    def stage(self, batch: Batch[np.ndarray]) -> None:
        """Puts this host's part of a mini-batch on the devices, and adds what the models say of it as they are now.

        It returns while they compute, so that the next can arrive meanwhile.
        """
        self._end_offload()
        is_used_after_an_update = self._settings.algorithm.epochs > 1 or bool(self._staged)
        off_policy = bool(batch.train_policy) and is_used_after_an_update
        staged = self._to_devices(batch)
        self.finish_staging()
        staged = self._with_model_outputs(staged, off_policy=off_policy)
        if self._settings.counts_rejections_first:
            staged = staged._replace(rejected=self._rejected(staged))
        self._staged.append(staged)
        if off_policy not in self._kinds_staged:  # It compiled, which takes hosts unequal times. They end it together.
            self._kinds_staged.add(off_policy)
            self.finish_staging()

    def finish_staging(self) -> None:
        jax.block_until_ready(self._staged[-1:])

    def update(self) -> list[Metrics]:
        """Makes one update for each staged mini-batch in each epoch, and returns their metrics on the host."""
        batches = self._staged
        self._staged = []
        if self._settings.per_token_advantages:
            batches = self._with_token_advantages(batches)
        metrics = []
        for number, batch in enumerate(batches * self._settings.algorithm.epochs):
            batch = batch._replace(on_policy=self.model.layout.put(np.asarray(number == 0)))
            self.state, update_metrics = self.train_step(self.state, self.frozen, batch, self.auxiliary_params)
            metrics.append(update_metrics)
        return jax.device_get(metrics)

    def logprob_gaps(self, batch: Batch[np.ndarray]) -> Float[np.ndarray, " trajectories"]:
        """Each trajectory's mean distance between the policy's log-probabilities and the sampler's.

        `batch` is this host's part. The pass is the one that gives `stage` its old log-probabilities.
        """
        self._end_offload()
        whole = self._to_devices(batch)
        mean_gaps = jax.jit(_mean_gaps, out_shardings=self.model.layout.sharding())
        return jax.device_get(mean_gaps(self._policy_logprobs(self.policy, whole), whole))

    def summed_losses(
        self, batch: Batch[np.ndarray], policy: Params | None = None
    ) -> Float[np.ndarray, " trajectories"]:
        """Each trajectory's cross-entropy, summed over its loss tokens. `batch` is this host's part.

        `policy` stands in for the present weights.
        """
        whole = self._to_devices(batch)
        return jax.device_get(self._summed_losses(self._policy_logprobs(policy or self.policy, whole), whole))

    def _to_devices(self, batch: Batch[np.ndarray]) -> Batch[Array]:
        while self.capacity < batch.count:
            self.capacity = max(1, 2 * self.capacity)
        return to_devices(batch, self.capacity, self.model.layout)

    def _end_offload(self) -> None:
        if self._device_shardings is not None:
            self._move(self._device_shardings)
            self._device_shardings = None

    def _move(self, shardings: PyTree[jax.sharding.Sharding]) -> None:
        moved = jax.device_put((self.state, self.frozen, self.auxiliary_params), shardings)
        self.state, self.frozen, self.auxiliary_params = jax.block_until_ready(moved)

    def _with_model_outputs(self, batch: Batch[Array], *, off_policy: bool) -> Batch[Array]:
        """Runs the forward-only passes. `off_policy` says that the policy will have moved before it meets `batch`."""
        wanted = self._settings.prepared_fields
        outputs = {}
        if off_policy or self._settings.needs_old_logprobs_first:
            outputs["old_logprobs"] = self._policy_logprobs(self.policy, batch)
        elif "old_logprobs" in wanted:
            # The first update's own forward pass gives its old log-probabilities. This only keeps the shapes the same.
            outputs["old_logprobs"] = batch.micro.sampler_logprobs
        if "reference_logprobs" in wanted:
            reference_params = self.frozen | self.auxiliary_params["reference"]
            outputs["reference_logprobs"] = self._reference_logprobs(reference_params, batch)
        if "teacher_logprobs" in wanted:
            outputs["teacher_logprobs"] = self._teacher_logprobs(self.auxiliary_params["teacher"], batch)
        if "old_values" in wanted:
            assert self.state.critic is not None
            outputs["old_values"] = self._values(self.state.critic.params | self.auxiliary_params["critic"], batch)
        return batch._replace(micro=batch.micro._replace(**outputs))

    def _with_token_advantages(self, batches: list[Batch[Array]]) -> list[Batch[Array]]:
        # A step with too few mini-batches is made up with empty ones, so that this compiles once.
        empty = batches[0]._replace(count=self.model.layout.put(np.zeros((), np.int32)))
        padding = [empty] * (self._settings.algorithm.mini_batches - len(batches))
        return [
            batch._replace(micro=batch.micro._replace(advantages=estimates, returns=returns))
            for batch, (estimates, returns) in zip(batches, self._advantages(batches + padding), strict=False)
        ]


def _summed_losses(
    logprobs: Float[Array, "micro_batches tokens"], batch: Batch[Array]
) -> Float[Array, " trajectories"]:
    micro = batch.micro
    return jnp.zeros(len(batch.lengths)).at[micro.trajectory].add(jnp.where(micro.loss_mask, -logprobs, 0))


def _mean_gaps(logprobs: Float[Array, "micro_batches tokens"], batch: Batch[Array]) -> Float[Array, " trajectories"]:
    micro = batch.micro
    gaps = jnp.where(micro.loss_mask, jnp.minimum(jnp.abs(logprobs - micro.sampler_logprobs), LARGEST_GAP), 0)
    return jnp.zeros(len(batch.lengths)).at[micro.trajectory].add(gaps) / jnp.maximum(batch.lengths, 1)
