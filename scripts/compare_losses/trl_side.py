"""TRL's own loss code, called on given arrays. A stand-in for the trainer holds its settings and takes its metrics."""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import torch
import trl
from peer import write_results
from trl.experimental.gkd import GKDTrainer


def grpo(x: SimpleNamespace, **changes: str | float) -> torch.Tensor:
    entropy = torch.distributions.Categorical(logits=x.logits).entropy()
    trainer = {
        "_get_per_token_logps_and_entropies": lambda *_, **__: (x.logprobs, entropy, None),
        "_metrics": {"train": defaultdict(list)},
        "_entropy_bonus_enabled": "entropy_coef" in changes,
        "accelerator": SimpleNamespace(
            num_processes=1, device="cpu", sync_gradients=True, gather=lambda t: t, reduce=lambda t, **_: t
        ),
        # TRL's default also multiplies the KL by the ratio, which is another method.
        "args": SimpleNamespace(delta=changes.get("delta"), steps_per_generation=1, use_bias_correction_kl=False),
        "aux_loss_enabled": False,
        "beta": 0.0,
        "current_gradient_accumulation_steps": 1,
        "epsilon_low": 0.2,
        "epsilon_high": 0.2,
        "importance_sampling_level": "token",
        "loss_type": "dapo",
        "max_completion_length": x.mask.shape[1],
        "model": SimpleNamespace(training=True),
        "off_policy_mask_threshold": None,
        "top_entropy_quantile": 1.0,
        "use_adaptive_entropy": False,
        "use_vllm": "vllm_importance_sampling_mode" in changes,
        "vllm_importance_sampling_correction": True,
        "vllm_importance_sampling_clip_min": 0.5,
        "vllm_importance_sampling_clip_max": 2.0,
    }
    inputs = {
        "prompt_ids": x.targets[:, :1],
        "prompt_mask": x.mask[:, :1].long(),
        "completion_ids": x.targets,
        "completion_mask": torch.ones_like(x.targets),
        "tool_mask": x.mask.long(),
        "advantages": x.advantages,
        "old_per_token_logps": x.old,
        "ref_per_token_logps": x.reference,
        "sampling_per_token_logps": x.sampler,
        "num_items_in_batch": x.mask.sum().float(),
    }
    return trl.GRPOTrainer._compute_loss(SimpleNamespace(**trainer | changes), None, inputs)


def distill(x: SimpleNamespace) -> torch.Tensor:
    return GKDTrainer.generalized_jsd_loss(x.logits, x.teacher_logits, x.targets.masked_fill(~x.mask, -100), beta=1.0)


GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence"}
write_results(
    f"TRL {trl.__version__}",
    {
        "GRPO": partial(grpo, loss_type="grpo"),
        "GRPO, k3": partial(grpo, loss_type="grpo", beta=0.3),
        "Dr.GRPO": partial(grpo, loss_type="dr_grpo"),
        "DAPO": partial(grpo, epsilon_high=0.28),
        "DAPO, dual clip": partial(grpo, epsilon_high=0.28, delta=3.0),
        "GSPO": partial(grpo, **GSPO, epsilon_low=3e-4, epsilon_high=4e-4),
        "GSPO, wide clip": partial(grpo, **GSPO),
        "CISPO": partial(grpo, loss_type="cispo", epsilon_high=2.0),
        "entropy bonus": partial(grpo, entropy_coef=0.1),
        "token importance, clipped both ways": partial(grpo, vllm_importance_sampling_mode="token_truncate"),
        "product importance, clipped both ways": partial(grpo, vllm_importance_sampling_mode="sequence_truncate"),
        # Under other reductions TRL keeps masked tokens in the divisor, and jaxrl, like verl, does not.
        "token importance mask, Dr.GRPO": partial(
            grpo, loss_type="dr_grpo", vllm_importance_sampling_mode="token_mask"
        ),
        "exact distillation": distill,
    },
)
