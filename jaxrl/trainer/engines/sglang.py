"""`rollout.engine=sglang`: samples on a fleet of servers, which the run starts unless it is given some."""

import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import jax

from jaxrl.config import Config
from jaxrl.data.text import text_of
from jaxrl.errors import UserError
from jaxrl.rollout.pipeline import Pipeline
from jaxrl.runs import checkpoints
from jaxrl.samplers.fleet.checks import ServerRequirements
from jaxrl.samplers.fleet.client import Fleet
from jaxrl.samplers.fleet.launch import Launch, starts_servers, visible_gpus
from jaxrl.samplers.fleet.listing import Listing
from jaxrl.samplers.fleet.local import LocalServers
from jaxrl.samplers.fleet.member import DesiredState
from jaxrl.samplers.fleet.routes import RouteReader
from jaxrl.samplers.fleet.sampler import FleetSampler
from jaxrl.trainer.engines import Engine, EngineNeeds, StartEngine
from jaxrl.trainer.fleet_probe import Probe
from jaxrl.trainer.worker import Worker
from jaxrl.weights.manager import StoreManager
from jaxrl_sglang.identity import tokenizer_digest

log = logging.getLogger("jaxrl")


def prepare(config: Config) -> StartEngine:
    """Divides this machine's GPUs between the servers and the trainer, or has them share all."""
    if config.sglang.colocate:
        _let_jax_free_gpu_memory()
    launch = Launch.plan(config, beside_trainer=True) if starts_servers(config) else None
    return partial(_start, config, launch)


def _let_jax_free_gpu_memory() -> None:
    # JAX's usual allocator never gives memory back. `address` does, and 0.10 has none that does (jax-ml/jax#39145).
    if jax.__version_info__ < (0, 11) and visible_gpus():
        raise UserError(
            f"sglang.colocate needs JAX 0.11 or later, and so Python 3.12: {jax.__version__} keeps GPU memory."
        )
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_ALLOCATOR="address")


async def _start(config: Config, launch: Launch | None, needs: EngineNeeds, cleanup: AsyncExitStack) -> Engine:
    base = needs.base
    arch = base.model.arch
    store = _open_store(config, cleanup, training=needs.training)
    urls: Callable[[], list[str]]
    if launch:
        logs = _server_logs(config.run_dir, training=needs.training)
        log.info("Starting %d SGLang server(s). Logs: %s", config.sglang.replicas, logs)
        servers = LocalServers(launch, base.folder_for_servers(), needs.longest_sequence, logs)
        urls = cleanup.enter_context(servers).urls
    else:
        urls = Listing(config.rollout.urls, config.rollout.urls_file)

    requirements = ServerRequirements(
        config, arch, tokenizer_digest(base.pretrained.folder), needs.longest_sequence, store
    )
    desired = DesiredState(store.url, requirements.check, config.rollout.partial, released=config.sglang.colocate)
    fleet = await cleanup.enter_async_context(Fleet(urls, desired, config.sglang, quiet=180 if launch else 10))
    await fleet.wait_for_servers(everyone=launch is not None or config.sglang.colocate)
    log.info("SGLang: %s. Weights go through %s.", ", ".join(fleet.members), store.url)

    sampler = FleetSampler(
        lambda url, version: needs.worker.call(Worker.publish_to_store, url, version),
        fleet,
        store,
        config.sglang,
        base.stop_tokens,
        partial(text_of, base.tokenizer),
        RouteReader.of(arch) if config.algorithm.routing_replay else None,
    )
    cleanup.push_async_callback(sampler.close)
    return Engine(sampler, Pipeline, probe=Probe(config, base.model, needs.worker, fleet, sampler).run)


def _open_store(config: Config, cleanup: AsyncExitStack, *, training: bool) -> StoreManager:
    run_dir = checkpoints.absolute(config.run_dir)
    url = config.weights.store or str(run_dir / "weights")
    if training:
        return StoreManager(url, str(run_dir) if config.weights.store else "")
    # An evaluation may run beside the training whose store this is.
    store = StoreManager.temporary(url)
    cleanup.callback(store.remove_all)
    return store


def _server_logs(run_dir: str, *, training: bool) -> Path:
    if "://" in run_dir or not training:
        return Path(tempfile.mkdtemp(prefix="jaxrl-sglang-"))
    return Path(checkpoints.absolute(run_dir)) / "sglang"
