"""CISPO: REINFORCE with a clipped importance weight, so that every token keeps a gradient."""

from jaxrl import losses
from jaxrl.config import AlgorithmConfig
from jaxrl.learner.objectives import LossAndMetrics, Tokens


def objective(tokens: Tokens, algorithm: AlgorithmConfig) -> LossAndMetrics:
    loss, clipped = losses.cispo(
        tokens.logprobs,
        tokens.old_logprobs,
        tokens.advantages,
        clip_low=algorithm.clip_low,
        clip_high=algorithm.clip_high,
    )
    return loss, {"clipped": clipped}
