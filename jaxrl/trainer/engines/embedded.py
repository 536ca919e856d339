"""`rollout.engine=embedded`: samples on the trainer's own devices."""

from contextlib import AsyncExitStack
from functools import partial

from jaxrl.config import Config
from jaxrl.planning.estimate import device_capacity, room_for_sampler
from jaxrl.planning.sampler_size import announce_sampler, sampler_spec
from jaxrl.rollout.collection import Rounds
from jaxrl.samplers.embedded.sampler import EmbeddedSampler
from jaxrl.trainer.engines import Engine, EngineNeeds, StartEngine
from jaxrl.trainer.worker import Worker


def prepare(config: Config) -> StartEngine:
    return partial(_start, config)


async def _start(config: Config, needs: EngineNeeds, cleanup: AsyncExitStack) -> Engine:
    model = needs.base.model
    room = room_for_sampler(config, model, device_capacity())
    spec = sampler_spec(config, model, needs.longest_sequence, needs.base.stop_tokens, room)
    announce_sampler(spec)
    return Engine(EmbeddedSampler(needs.worker.part(Worker.embedded_engine), spec), Rounds, spec)
