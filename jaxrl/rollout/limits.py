"""How long the sequences of a run's episodes can be. Every compiled shape follows from this."""

from jaxrl.config import Config
from jaxrl.rollout.episodes import episode_kinds
from jaxrl.rollout.types import Limits


def limits(config: Config, prompt: int, *, evaluating: bool = False) -> Limits:
    """Bounds all tasks' sequences for problems of up to `prompt` tokens. `evaluating` covers evaluation too.

    Fine-tuning samples nothing, so there `prompt` is a whole conversation.
    """
    if config.sft.enabled:
        return Limits(prompt=prompt, sequence=prompt, sequences=1, budget=config.sft.max_tokens)
    each = [kind.limits(prompt, evaluating=evaluating) for kind in episode_kinds(config, evaluating=evaluating)]
    return Limits(*map(max, zip(*each, strict=True)))
