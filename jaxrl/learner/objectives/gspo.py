"""GSPO: the clipped surrogate, with one ratio for each sequence."""

from jaxrl import losses
from jaxrl.config import AlgorithmConfig
from jaxrl.learner.objectives import LossAndMetrics, Tokens


def objective(tokens: Tokens, algorithm: AlgorithmConfig) -> LossAndMetrics:
    loss, clipped = losses.gspo_surrogate(
        tokens.logprobs,
        tokens.old_logprobs,
        tokens.advantages,
        tokens.mask,
        tokens.sequences,
        tokens.sequence_count,
        clip_low=algorithm.clip_low,
        clip_high=algorithm.clip_high,
        dual_clip=algorithm.dual_clip,
    )
    return loss, {"clipped": clipped}
