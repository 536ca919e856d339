"""jaxrl's side: the train step's own loss and advantages, chosen by a user's settings, on given arrays."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import losses
from jaxrl.config import AlgorithmConfig, Config, CriticConfig, ImportanceConfig, KLConfig
from jaxrl.learner import advantages
from jaxrl.learner.loss import PolicyOutputs, loss_sums, trajectory_weights
from jaxrl.learner.packing import Batch, MicroBatch
from jaxrl.learner.settings import StepSettings


def settings_of(config: Config, x: SimpleNamespace) -> StepSettings:
    config.rollout.samples_per_prompt = x.rewards.shape[1]
    config.rollout.max_new_tokens = x.mask.shape[1]
    return StepSettings.of(config)


def batch_of(config: Config, x: SimpleNamespace) -> Batch:
    """All responses end to end, in one micro-batch."""
    numbers = jnp.indices(x.mask.shape)[0]
    micro = MicroBatch(
        rows=None,
        targets=x.targets,
        loss_mask=x.mask,
        real=x.mask,
        trajectory=numbers,
        sequence=numbers,
        offset=jnp.where(x.mask, x.mask.cumsum(1) - 1, 0),
        sampler_logprobs=x.sampler,
        temperatures=jnp.zeros(x.mask.shape),
        old_logprobs=x.old,
        reference_logprobs=x.reference,
        old_values=x.old_values,
    )
    micro = jax.tree.map(lambda array: array.reshape(1, -1), micro)
    return Batch(micro, 1, x.advantages, x.mask.sum(1), x.rewards.ravel(), kl_coef=config.kl.coef, on_policy=False)


def loss(
    x: SimpleNamespace, kl: KLConfig | None = None, importance: ImportanceConfig | None = None, **algorithm: str | float
) -> jax.Array:
    config = Config(
        algorithm=AlgorithmConfig(**algorithm), kl=kl or KLConfig(), importance=importance or ImportanceConfig()
    )
    settings = settings_of(config, x)
    batch = batch_of(config, x)
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(x.logits), x.targets[..., None], -1).ravel()
    micro = jax.tree.map(lambda array: array[0], batch.micro)
    sums = loss_sums(settings, batch, micro, PolicyOutputs(logprobs, losses.entropy(x.logits).ravel()))
    _, divisor = trajectory_weights(settings, batch.lengths - sums["rejected"])
    return sums["loss"] / divisor


def gae(x: SimpleNamespace, part: int) -> jax.Array:
    """The advantages if `part` is 0, and the returns if it is 1."""
    config = Config(
        algorithm=AlgorithmConfig(advantage="gae", gamma=0.97, gae_lambda=0.9, whiten=True),
        kl=KLConfig(0.3, "k1", placement="reward"),
        critic=CriticConfig(enabled=True),
    )
    return advantages.per_token(settings_of(config, x), [batch_of(config, x)])[0][part] * x.mask.ravel()


def adapted(x: SimpleNamespace) -> jax.Array:
    adapt = partial(losses.adapt_kl_coef, target=1.0, samples=32, horizon=100)
    return jnp.array(list(accumulate(x.kls.tolist(), adapt, initial=0.3))[1:])


GRPO = {"reduction": "trajectory_mean"}
MASK = ImportanceConfig("token", "mask", 0.5, 2.0)
METHODS: dict[str, Callable[[SimpleNamespace], jax.Array]] = {
    "GRPO": partial(loss, **GRPO),
    "GRPO, k3": partial(loss, **GRPO, kl=KLConfig(0.3, "k3")),
    "GRPO, k3 with clamp": partial(loss, **GRPO, kl=KLConfig(0.3, "k3", clamp=10.0)),
    "k2": partial(loss, kl=KLConfig(0.3, "k2")),
    "Dr.GRPO": partial(loss, reduction="constant"),
    "DAPO": partial(loss, clip_high=0.28),
    "DAPO, dual clip": partial(loss, clip_high=0.28, dual_clip=3.0),
    "GSPO": partial(loss, **GRPO, objective="gspo", clip_low=3e-4, clip_high=4e-4),
    "GSPO, wide clip": partial(loss, **GRPO, objective="gspo"),
    "CISPO": partial(loss, objective="cispo", clip_low=1.0, clip_high=1.0),
    "entropy bonus": partial(loss, entropy_coef=0.1),
    "token importance, truncated": partial(loss, importance=ImportanceConfig("token")),
    "product importance, truncated": partial(loss, importance=ImportanceConfig("product")),
    "token importance, clipped both ways": partial(loss, importance=ImportanceConfig("token", low=0.5)),
    "product importance, clipped both ways": partial(loss, importance=ImportanceConfig("product", low=0.5)),
    "token importance mask": partial(loss, importance=MASK),
    "token importance mask, GRPO": partial(loss, **GRPO, importance=MASK),
    "token importance mask, Dr.GRPO": partial(loss, reduction="constant", importance=MASK),
    "exact distillation": lambda x: losses.kl_exact(x.logits, x.teacher_logits).mean(where=x.mask),
    "value loss": lambda x: losses.value_loss(x.values, x.old_values, x.returns, clip=0.5)[0].mean(where=x.mask),
    "z-score advantages": lambda x: losses.group_advantages(x.rewards, "z_score"),
    "mean advantages": lambda x: losses.group_advantages(x.rewards, "mean"),
    "leave-one-out advantages": lambda x: losses.group_advantages(x.rewards, "leave_one_out"),
    "GAE, k1 in the reward, whitened": partial(gae, part=0),
    "GAE's returns": partial(gae, part=1),
    "adaptive KL": adapted,
}


def evaluate(name: str, arrays: dict[str, np.ndarray], *, gradient: bool) -> list[jax.Array]:
    """The method's value, then its gradient by the logits and the values."""

    def value(logits: jax.Array, values: jax.Array) -> jax.Array:
        inputs = jax.tree.map(jnp.asarray, arrays) | {"logits": logits, "values": values}
        return METHODS[name](SimpleNamespace(**inputs))

    if not gradient:
        return [value(arrays["logits"], arrays["values"])]
    result, grads = jax.jit(jax.value_and_grad(value, (0, 1)))(arrays["logits"], arrays["values"])
    return [result, jnp.concatenate([grad.ravel() for grad in grads])]
