"""The embedded sampler on a tiny model, with no trainer."""

import asyncio
import dataclasses

import jax
import numpy as np

from jaxrl.config import Config, RolloutConfig
from jaxrl.hosts.remote import Remote
from jaxrl.learner.packing import pack
from jaxrl.learner.step import batch_logprobs
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.embedded.engine import Engine
from jaxrl.samplers.embedded.sampler import EmbeddedSampler
from tests import tiny

STOPS = (0, 7)
TEMPERATURE = 0.6


def letters(tokens):
    return "".join(chr(ord("a") + token % 26) for token in tokens)


class Bench:
    def __init__(self, model, params=None, slots=4, shard_weights=False, text_of=letters, **changes):
        self.model, self.params = model, params or tiny.params(model)
        config = Config(rollout=RolloutConfig(slots=slots, shard_weights=shard_weights))
        sizes = {"page_size": 16, "prefill_chunk": 32, "pages": 160} | changes
        self.spec = dataclasses.replace(sampler_spec(config, model, 240, STOPS), **sizes)
        self.engine = Engine(model, self.spec, lambda: self.params, text_of)

    def run(self, episodes, version=0):
        """`episodes` takes the sampler, and returns what to await together."""

        async def run():
            sampler = EmbeddedSampler(Remote.local(self.engine), self.spec)
            await sampler.publish(version)
            async with asyncio.timeout(120):
                results = await asyncio.gather(*episodes(sampler))
            self.metrics = sampler.take_metrics()
            return results

        return asyncio.run(run())


def largest_gap(model, params, sequences, replay=None):
    """Between the sampler's log-probabilities and the trainer's, from one pass over each whole sequence."""
    spec = tiny.packing(model, 256, replay=replay, trajectories=len(sequences), longest_sequence=256)
    batch = pack([Trajectory((sequence,)) for sequence in sequences], np.ones(len(sequences)), spec)
    trainer = np.asarray(jax.jit(lambda batch: batch_logprobs(model, TEMPERATURE, params, batch))(batch))
    return np.abs(trainer - batch.micro.sampler_logprobs)[batch.micro.loss_mask].max()
