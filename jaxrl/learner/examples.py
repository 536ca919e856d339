"""From the examples of supervised fine-tuning to a batch."""

from collections import abc

import numpy as np

from jaxrl.data.supervised.types import Example, MarkedTokens
from jaxrl.learner.packing import Batch, PackingSpec, pack
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.types import Sequence


def pack_examples(examples: abc.Sequence[Example], spec: PackingSpec, learning_rate: float = 0.0) -> Batch[np.ndarray]:
    """Packs each example as a trajectory. The tokens before a sequence's first trained one are its prompt."""
    trajectories = [Trajectory(tuple(map(_as_sequence, example.sequences))) for example in examples]
    return pack(trajectories, np.ones(len(examples)), spec)._replace(learning_rate=np.float32(learning_rate))


def _as_sequence(marked: MarkedTokens) -> Sequence:
    start = int(marked.trained.argmax())
    response = marked.tokens[start:]
    return Sequence(
        prompt=marked.tokens[:start],
        response=response,
        logprobs=np.zeros(len(response), np.float32),
        loss_mask=marked.trained[start:],
        versions=np.zeros(len(response), np.int32),
        finish_reason="stop",
    )
