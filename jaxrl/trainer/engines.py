"""Starts the sampler that the settings name."""

import logging
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
from etils import epath

from jaxrl.config import Config
from jaxrl.data.text import text_of
from jaxrl.errors import UserError
from jaxrl.hosts.remote import Remote
from jaxrl.planning import shapes
from jaxrl.planning.estimate import device_capacity, room_for_sampler
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.rollout.collection import Collector, Rounds
from jaxrl.rollout.pipeline import Pipeline
from jaxrl.runs import checkpoints
from jaxrl.samplers.embedded.sampler import EmbeddedSampler
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.fleet.checks import ServerRequirements
from jaxrl.samplers.fleet.client import Fleet
from jaxrl.samplers.fleet.launch import Launch, starts_servers, visible_gpus
from jaxrl.samplers.fleet.listing import Listing
from jaxrl.samplers.fleet.local import LocalServers
from jaxrl.samplers.fleet.member import DesiredState
from jaxrl.samplers.fleet.sampler import FleetSampler
from jaxrl.samplers.types import Sampler
from jaxrl.trainer.setup import Setup
from jaxrl.trainer.worker import Worker
from jaxrl.weights.manager import StoreManager
from jaxrl_sglang.identity import tokenizer_digest

log = logging.getLogger("jaxrl")


class Engine(NamedTuple):
    sampler: Sampler
    collector: Callable[..., Collector]
    embedded: SamplerSpec | None


def share_gpus(config: Config) -> Launch | None:
    """Call it before JAX starts. Returns how to start local servers, if the run needs them."""
    if config.rollout.engine == "sglang" and config.sglang.colocate:
        # JAX's usual allocator never gives memory back. `address` does, and 0.10 has none that does (jax-ml/jax#39145).
        if jax.__version_info__ < (0, 11) and visible_gpus():
            raise UserError(
                f"sglang.colocate needs JAX 0.11 or later, and so Python 3.12: {jax.__version__} keeps GPU memory."
            )
        os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_ALLOCATOR="address")
    return Launch.plan(config, beside_trainer=True) if starts_servers(config) else None


async def start_engine(setup: Setup, worker: Remote[Worker], launch: Launch | None, cleanup: AsyncExitStack) -> Engine:
    config, arch = setup.config, setup.model.arch
    if config.rollout.engine == "embedded":
        room = room_for_sampler(config, setup.model, device_capacity())
        spec = sampler_spec(config, setup.model, setup.limits.sequence, setup.stop_tokens, room)
        return Engine(EmbeddedSampler(worker.part(Worker.embedded_engine), spec), Rounds, spec)

    run_dir, training = checkpoints.absolute(config.run_dir), setup.problems is not None
    store = config.weights.store or str(run_dir / "weights")
    # An evaluation may run beside the training whose store this is.
    store_manager = (
        StoreManager(store, str(run_dir) if config.weights.store else "") if training else StoreManager.temporary(store)
    )
    if not training:
        cleanup.callback(store_manager.remove_all)
    urls: Callable[[], list[str]]
    if launch:
        logs = _local_logs(run_dir, training)
        log.info("Starting %d SGLang server(s). Logs: %s", config.sglang.replicas, logs)
        urls = cleanup.enter_context(
            LocalServers(launch, setup.source.folder.resolve(), setup.limits.sequence, logs)
        ).urls
    else:
        urls = Listing(config.rollout.urls, config.rollout.urls_file)
    requirements = ServerRequirements(
        config, arch, tokenizer_digest(setup.source.folder), setup.limits.sequence, store_manager
    )
    desired = DesiredState(
        store_manager.url, requirements.check, config.rollout.partial, released=config.sglang.colocate
    )
    fleet = await cleanup.enter_async_context(Fleet(urls, desired, config.sglang, quiet=180 if launch else 10))
    await fleet.wait_for_servers(everyone=launch is not None or config.sglang.colocate)
    log.info("SGLang: %s. Weights go through %s.", ", ".join(fleet.members), store_manager.url)

    async def write(url: str, version: str) -> Future[Any]:
        return await worker.call(Worker.publish_to_store, url, version)

    replay = shapes.replayed_routes(config, arch)
    decode = partial(text_of, setup.tokenizer)
    sampler = FleetSampler(write, fleet, store_manager, config.sglang, setup.stop_tokens, decode, replay)
    cleanup.push_async_callback(sampler.close)
    return Engine(sampler, Pipeline, None)


def _local_logs(run_dir: epath.Path, training: bool) -> Path:
    if "://" in str(run_dir) or not training:
        return Path(tempfile.mkdtemp(prefix="jaxrl-sglang-"))
    return Path(run_dir) / "sglang"
