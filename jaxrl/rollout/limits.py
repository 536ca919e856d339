"""How long the sequences of a run's episode can be. Every compiled shape follows from this."""

from jaxrl.config import Config
from jaxrl.rollout.episodes import episode_kind
from jaxrl.rollout.types import Limits


def limits(config: Config, prompt: int, *, evaluating: bool = False) -> Limits:
    """Bounds the sequences for problems of up to `prompt` tokens. `evaluating` covers evaluation and training."""
    return episode_kind(config).limits(prompt, evaluating=evaluating)
