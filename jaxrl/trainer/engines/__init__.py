"""Starts the sampler that `rollout.engine` names.

Each kind is a file in this folder, named as the setting names it, with a function `prepare(config) -> StartEngine`.
To add one, write its file and add its name to the values of `RolloutConfig.engine`.
"""

import importlib
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass

from jaxrl.config import Config
from jaxrl.data.types import Problem
from jaxrl.hosts.remote import Remote
from jaxrl.learner.packing import PackingSpec
from jaxrl.rollout.collection import Collector
from jaxrl.rollout.groups import TaskRunners
from jaxrl.rollout.mixture import Mixture
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.types import Sampler
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.event_loop import EventLoop
from jaxrl.trainer.worker import Worker


@dataclass(frozen=True)
class EngineNeeds:
    """What a run gives to its sampler, and asks of it."""

    base: BaseModel
    worker: Remote[Worker]  # holds the weights
    longest_sequence: int
    training: bool  # or only evaluating


@dataclass(frozen=True)
class Engine:
    """A started sampler, and the way to gather a step's groups from it."""

    sampler: Sampler
    make_collector: Callable[[TaskRunners, Mixture, Config], Collector]
    embedded: SamplerSpec | None = None  # what every `Worker` must build, if it samples on the trainer's devices
    # Given the step to start from, once its weights are loaded, refuses a sampler that computes another model.
    probe: Callable[[Sequence[Problem], PackingSpec, int], Coroutine[object, None, None]] | None = None


# Starts a sampler on the run's event loop. Whatever it puts on the stack is closed when the run ends.
StartEngine = Callable[[EngineNeeds, AsyncExitStack], Coroutine[object, None, Engine]]


def prepare_engine(config: Config) -> StartEngine:
    """Does what the sampler needs done before JAX starts, and returns the function that starts it."""
    return importlib.import_module(f"{__name__}.{config.rollout.engine}").prepare(config)


def start_sampler(start_engine: StartEngine, needs: EngineNeeds, loop: EventLoop, cleanup: ExitStack) -> Engine:
    """Starts the sampler on `loop`, where `cleanup` will also stop it."""
    async_cleanup = AsyncExitStack()
    cleanup.callback(lambda: loop.run(async_cleanup.aclose()))
    return loop.run(start_engine(needs, async_cleanup))
