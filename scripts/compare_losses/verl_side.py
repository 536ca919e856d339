"""verl's own loss and advantage functions, called on given arrays."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import verl
from peer import write_results
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask
from verl.workers.config import ActorConfig

PER_TRAJECTORY = "seq-mean-token-mean"


def policy(
    x: SimpleNamespace,
    name: str = "vanilla",
    mode: str = "token-mean",
    clips: tuple[float, float] = (0.2, 0.2),
    dual_clip: float = math.inf,
    **correction: str | float,
) -> torch.Tensor:
    config = ActorConfig(
        strategy="fsdp",
        rollout_n=1,
        use_dynamic_bsz=True,
        clip_ratio_low=clips[0],
        clip_ratio_high=clips[1],
        clip_ratio_c=min(dual_clip, 1e30),
    )
    mask = x.mask.float()
    weights = None
    if correction:
        found, mask, _ = compute_rollout_correction_and_rejection_mask(x.old, x.sampler, mask, **correction)
        weights = found.batch["rollout_is_weights"]
    advantages = x.advantages[:, None].expand_as(mask)
    return core_algos.get_policy_loss_fn(name)(x.old, x.logprobs, advantages, mask, mode, config, weights)[0]


def with_kl(x: SimpleNamespace, estimator: str, mode: str = "token-mean") -> torch.Tensor:
    kl = core_algos.kl_penalty(x.logprobs, x.reference, estimator)
    return policy(x, mode=mode) + 0.3 * core_algos.agg_loss(kl, x.mask.float(), mode)


def of_groups(x: SimpleNamespace, estimator: str, **options: bool) -> torch.Tensor:
    groups, samples = x.rewards.shape
    rewards = x.rewards.reshape(-1, 1)
    index = np.arange(groups).repeat(samples)
    return core_algos.get_adv_estimator_fn(estimator)(rewards, torch.ones_like(rewards), index, **options)[0]


def gae(x: SimpleNamespace, part: int) -> torch.Tensor:
    """The reward comes at the last loss token, less 0.3 x k1 at every one."""
    mask = x.mask.float()
    last = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    rewards = core_algos.compute_rewards(last * x.rewards.reshape(-1, 1), x.old * mask, x.reference * mask, 0.3)
    return core_algos.compute_gae_advantage_return(rewards, x.old_values, mask, 0.97, 0.9)[part] * mask


def adapted(x: SimpleNamespace) -> torch.Tensor:
    controller = core_algos.AdaptiveKLController(0.3, 1.0, 100)
    coefs = []
    for kl in x.kls.tolist():
        controller.update(kl, 32)
        coefs.append(controller.value)
    return torch.tensor(coefs)


MASK = {"rollout_is": "token", "rollout_rs": "token_k1", "rollout_rs_threshold": "0.5_2.0"}
write_results(
    f"verl {verl.__version__}",
    {
        "GRPO": partial(policy, mode=PER_TRAJECTORY),
        "GRPO, k3 with clamp": partial(with_kl, estimator="k3", mode=PER_TRAJECTORY),
        "k2": partial(with_kl, estimator="k2"),
        "Dr.GRPO": partial(policy, mode="seq-mean-token-sum-norm"),
        "DAPO": partial(policy, clips=(0.2, 0.28)),
        "DAPO, dual clip": partial(policy, clips=(0.2, 0.28), dual_clip=3.0),
        "GSPO": partial(policy, name="gspo", mode=PER_TRAJECTORY, clips=(3e-4, 4e-4)),
        "GSPO, wide clip": partial(policy, name="gspo", mode=PER_TRAJECTORY),
        "CISPO": partial(policy, name="cispo", clips=(1.0, 1.0)),
        "entropy bonus": lambda x: policy(x) - 0.1 * core_algos.compute_entropy_loss(x.logits, x.mask.float()),
        "token importance, truncated": partial(policy, rollout_is="token", rollout_is_threshold=2.0),
        "product importance, truncated": partial(policy, rollout_is="sequence", rollout_is_threshold=2.0),
        "token importance mask": partial(policy, **MASK),
        "token importance mask, GRPO": partial(policy, mode=PER_TRAJECTORY, **MASK),
        "value loss": lambda x: core_algos.compute_value_loss(x.values, x.returns, x.old_values, x.mask, 0.5)[0],
        "z-score advantages": partial(of_groups, estimator="grpo"),
        "mean advantages": partial(of_groups, estimator="grpo", norm_adv_by_std_in_grpo=False),
        "leave-one-out advantages": partial(of_groups, estimator="rloo"),
        "GAE, k1 in the reward, whitened": partial(gae, part=0),
        "GAE's returns": partial(gae, part=1),
        "adaptive KL": adapted,
    },
)
