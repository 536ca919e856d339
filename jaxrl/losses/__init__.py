"""Advantages, objectives, divergences and reductions, as pure functions of arrays."""

from jaxrl.losses.advantages import (
    distillation_advantages,
    gae,
    group_advantages,
    is_informative,
    overlong_penalty,
    positive_part,
    vtrace,
    whiten,
)
from jaxrl.losses.divergences import adapt_kl_coef, entropy, kl_exact, kl_k1, kl_k2, kl_k3
from jaxrl.losses.objectives import cispo, clipped_surrogate, gspo_surrogate, importance_weights, value_loss
from jaxrl.losses.reductions import sequence_mean, sequence_sum, token_weights

__all__ = [
    "adapt_kl_coef",
    "cispo",
    "clipped_surrogate",
    "distillation_advantages",
    "entropy",
    "gae",
    "group_advantages",
    "gspo_surrogate",
    "importance_weights",
    "is_informative",
    "kl_exact",
    "kl_k1",
    "kl_k2",
    "kl_k3",
    "overlong_penalty",
    "positive_part",
    "sequence_mean",
    "sequence_sum",
    "token_weights",
    "value_loss",
    "vtrace",
    "whiten",
]
