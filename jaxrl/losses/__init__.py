"""The maths: arrays in, arrays out."""

from jaxrl.losses.advantages import group_advantages, is_informative, overlong_penalty
from jaxrl.losses.objectives import clipped_surrogate, kl_k3
from jaxrl.losses.reductions import token_weights

__all__ = ["clipped_surrogate", "group_advantages", "is_informative", "kl_k3", "overlong_penalty", "token_weights"]
