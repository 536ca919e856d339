"""Holds the training state on the devices, and runs a step's updates."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl.config import Config
from jaxrl.learner import advantages
from jaxrl.learner.companions import Companions
from jaxrl.learner.objective import Metrics, masks_tokens
from jaxrl.learner.optimizer import TrainState
from jaxrl.learner.packing import Batch
from jaxrl.learner.step import Others, batch_logprobs, batch_values, train_step
from jaxrl.models import weights
from jaxrl.models.transformer import Params, Transformer
from jaxrl.rollout.limits import limits


def describe_state(model: Transformer, config: Config) -> TrainState:
    def own(model: Transformer) -> TrainState:
        trained = [name for name in model.weights if model.is_trained(name)]
        moments = weights.describe(model, trained, host=config.memory.offload_optimizer)
        count = jax.ShapeDtypeStruct((), jnp.int32, sharding=model.layout.sharding())
        return TrainState(weights.describe(model, trained), optax.ScaleByAdamState(count, moments, moments))

    critic = Companions.of(model, config).critic
    return own(model)._replace(critic=critic and own(critic))


def describe_frozen(model: Transformer, config: Config, *, reference: bool = False) -> Params:
    """The untrained weights, or the reference model's own: with LoRA it has none, being the base with no adapters."""
    names = [name for name, w in model.weights.items() if not w.adapter and model.is_trained(name) == reference]
    host, precise = config.memory.offload_frozen, [name for name in names if model.weights[name].precise]
    return weights.describe(model, names, model.layout.dtype, host=host) | weights.describe(model, precise, host=host)


def describe_others(model: Transformer, config: Config) -> dict[str, Params]:
    (critic, reference, teacher), others = Companions.of(model, config), {}
    if critic:
        others["critic"] = describe_frozen(critic, config)
    if reference:
        others["reference"] = describe_frozen(model, config, reference=True)
    if teacher:
        others["teacher"] = describe_frozen(teacher, config) | describe_frozen(teacher, config, reference=True)
    return others


def jit_train_step(model: Transformer, config: Config) -> Any:
    """The state comes out as it went in, so that there is one compile and its buffers are reused."""
    shardings = jax.tree.map(lambda like: like.sharding, describe_state(model, config))
    return jax.jit(
        partial(train_step, model, config), donate_argnums=0, out_shardings=(shardings, model.layout.sharding())
    )


def counts_rejections_first(config: Config) -> bool:
    """A trajectory's weight depends on how many of its tokens are kept, and its sequences may lie far apart."""
    return masks_tokens(config) and config.algorithm.reduction == "trajectory_mean" and limits(config, 0).sequences > 1


def prepared_fields(config: Config) -> list[str]:
    """The optional fields of a micro-batch that are filled in before the train step."""
    algorithm = config.algorithm
    present = {
        "old_logprobs": algorithm.mini_batches * algorithm.epochs > 1 or _needs_old_first(config),
        "reference_logprobs": config.kl.coef and config.kl.estimator != "exact",
        "teacher_logprobs": config.distill.teacher and config.distill.estimator != "exact",
        "old_values": config.critic.enabled,
        "returns": config.critic.enabled,
        "advantages": advantages.are_per_token(config),
    }
    return [name for name, wanted in present.items() if wanted]


def _needs_old_first(config: Config) -> bool:
    return advantages.kl_in_reward(config) or counts_rejections_first(config)


class Learner:
    def __init__(
        self, model: Transformer, config: Config, capacity: int, state: TrainState, frozen: Params, others: Others
    ) -> None:
        self.model, self.config, self.capacity = model, config, capacity
        self.state, self.frozen, self.others = state, frozen, others
        self._staged: list[Batch] = []
        self._homes: Any = None  # the shardings to go back to, while parked
        self._step = jit_train_step(model, config)
        critic, reference, teacher = Companions.of(model, config)
        per_token = partial(jax.jit, out_shardings=model.layout.sharding(None, "tokens"))
        self._logprobs = per_token(partial(batch_logprobs, model, config))
        self._reference_logprobs: Any = reference and per_token(partial(batch_logprobs, reference, config))
        self._teacher_logprobs: Any = teacher and per_token(partial(batch_logprobs, teacher, config, role="teacher"))
        self._values: Any = critic and per_token(partial(batch_values, critic))
        self._advantages = per_token(partial(advantages.per_token, config))
        self._rejected = jax.jit(partial(advantages.rejected_tokens, config), out_shardings=model.layout.sharding())

    @property
    def policy(self) -> Params:
        return self.state.params | self.frozen

    def park(self) -> None:
        """Moves everything to host memory until the next `stage`, leaving the devices to colocated servers."""
        if self._homes is None:
            self._homes = jax.tree.map(lambda x: x.sharding, (self.state, self.frozen, self.others))
            self._move(jax.tree.map(lambda home: home.with_memory_kind("pinned_host"), self._homes))

    def _move(self, shardings: Any) -> None:
        moved = jax.device_put((self.state, self.frozen, self.others), shardings)
        self.state, self.frozen, self.others = jax.block_until_ready(moved)

    def stage(self, batch: Batch) -> None:
        """Puts a mini-batch on the devices, with what the update needs from the models as they are now."""
        config, layout, wanted = self.config, self.model.layout, prepared_fields(self.config)

        def at_capacity(x: np.ndarray) -> jax.Array:
            full = np.zeros((self.capacity, *x.shape[1:]), x.dtype)
            full[: len(x)] = x
            return layout.put(full, None, "tokens")

        if self._homes is not None:
            self._move(self._homes)
            self._homes = None
        trains = batch.train_policy
        batch = Batch(jax.tree.map(at_capacity, batch.micro), *jax.tree.map(layout.put, batch[1:]))
        # The first update's own forward pass gives its old log-probabilities; this stand-in only keeps the shapes.
        found = {"old_logprobs": batch.micro.sampler_logprobs} if "old_logprobs" in wanted else {}
        if _needs_old_first(config) or (trains and (config.algorithm.epochs > 1 or self._staged)):
            found["old_logprobs"] = self._logprobs(self.policy, batch)
        if "reference_logprobs" in wanted:
            found["reference_logprobs"] = self._reference_logprobs(self.others["reference"] | self.frozen, batch)
        if "teacher_logprobs" in wanted:
            found["teacher_logprobs"] = self._teacher_logprobs(self.others["teacher"], batch)
        if "old_values" in wanted:
            found["old_values"] = self._values(self.state.critic.params | self.others["critic"], batch)
        batch = batch._replace(micro=batch.micro._replace(**found))
        if counts_rejections_first(config):
            batch = batch._replace(rejected=self._rejected(batch))
        self._staged.append(jax.block_until_ready(batch))

    def update(self) -> list[Metrics]:
        """Makes one update for each staged mini-batch in each epoch, and returns their metrics."""
        batches, self._staged, put = self._staged, [], self.model.layout.put
        if advantages.are_per_token(self.config):
            # A short step is made up with unused copies, so that this compiles once.
            unused = [batches[0]._replace(count=put(np.zeros((), np.int32)))] * (
                self.config.algorithm.mini_batches - len(batches)
            )
            batches = [
                batch._replace(micro=batch.micro._replace(advantages=estimate, returns=returns))
                for batch, (estimate, returns) in zip(batches, self._advantages(batches + unused), strict=False)
            ]
        metrics: list[Metrics] = []
        for batch in batches * self.config.algorithm.epochs:
            batch = batch._replace(on_policy=put(np.asarray(not metrics)))
            self.state, new = self._step(self.state, self.frozen, batch, self.others)
            metrics.append(new)
        return jax.device_get(metrics)
