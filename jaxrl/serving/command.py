"""`jaxrl serve`: checks all that it can, loads the weights, and answers requests until it is stopped."""

import asyncio
import logging
import socket
from contextlib import ExitStack

from aiohttp import web

from jaxrl.errors import Stopped, UserError
from jaxrl.files import raise_open_file_limit
from jaxrl.hosts.commands import Hosts, join
from jaxrl.hosts.process import configure_process
from jaxrl.models.transformer import Transformer
from jaxrl.planning.estimate import device_capacity
from jaxrl.planning.server_size import server_memory, server_spec
from jaxrl.rollout.endpoint.server import BACKLOG
from jaxrl.runs import checkpoints, resume
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.embedded.weights import sampling_model
from jaxrl.secrets import API_KEY_VARIABLE
from jaxrl.serving.access import Access
from jaxrl.serving.address import Address, ip_of
from jaxrl.serving.app import build_app, describe, most_body_bytes
from jaxrl.serving.chats import Chats
from jaxrl.serving.fleet_routes import FleetRoutes
from jaxrl.serving.service import Service
from jaxrl.serving.target import Target
from jaxrl.serving.worker import ServingWorker, merged_model
from jaxrl.telemetry.chips import GIB
from jaxrl.trainer.base_model import BaseModel

log = logging.getLogger("jaxrl")

_USUAL_CONTEXT = 32768  # A model's own can be a million tokens, and the cache must hold one whole sequence.
_LEAST_REQUESTS = 1024
_REQUESTS_PER_SLOT = 4
_SECONDS_TO_ANSWER = 5.0  # for the requests that a stop has ended


def serve(target: Target, address: Address, context_length: int | None, max_requests: int | None) -> None:
    """Every host of a slice calls this, and host 0 listens. It ends by raising, as `Stopped` on a stop signal."""
    config = target.config
    base = BaseModel(config)
    # A preempted slice comes back with empty disks, but its trainer's bucket keeps the compiled programs.
    configure_process(target.bucket)
    with join(config.hosts, lambda: ServingWorker(base)) as hosts, ExitStack() as cleanup:
        if not hosts.is_leader:
            return
        bound = cleanup.enter_context(address.bind())
        longest = _check(target, base, context_length)
        model = merged_model(base)
        spec = server_spec(config, model, longest, base.stop_tokens, device_capacity())
        service = Service(hosts.worker, spec)
        slots = spec.slots * sampling_model(model, spec.shard_weights).layout.shards("tokens")
        access = Access(ip_of(bound).is_loopback, max_requests or max(_LEAST_REQUESTS, _REQUESTS_PER_SLOT * slots))
        chats = Chats(service, base)
        _announce(target, model, spec, access, chats)
        fleet = FleetRoutes(service, describe(service, base, access))
        app = build_app(service, chats, fleet, target.name, access)
        asyncio.run(_run(hosts, service, fleet, target, app, address, bound))


def _check(target: Target, base: BaseModel, context_length: int | None) -> int:
    """Refuses what cannot be served. Returns the longest sequence."""
    try:
        base.check()
    except UserError as error:
        if not target.checkpoint:
            raise
        raise UserError(f"{target.checkpoint} needs its base model, which --config.model.path names: {error}") from None
    if checkpoint := target.checkpoint:
        description = resume.describe_run(target.config, base.pretrained.fingerprint(), "")
        resume.check_weights(checkpoints.read_record(checkpoint), description, checkpoint)
    positions = base.model.arch.max_positions
    if context_length and context_length > positions:
        raise UserError(f"--context-length ({context_length}) exceeds the model's {positions} positions.")
    return context_length or min(target.longest_sequence or _USUAL_CONTEXT, positions)


def _warn_if_too_large(model: Transformer, spec: SamplerSpec) -> None:
    capacity = device_capacity()
    peak = max(sum(parts.values()) for parts in server_memory(model, spec).values())
    if capacity and peak > capacity:
        log.warning(
            "This server will probably run out of memory: a device needs about %.1f GiB, and has %.1f. Set "
            "model.dtype=bfloat16 or rollout.shard_weights, lower --context-length, or use more devices.",
            peak / GIB,
            capacity / GIB,
        )


def _announce(target: Target, model: Transformer, spec: SamplerSpec, access: Access, chats: Chats) -> None:
    layout = model.layout
    weights = target.checkpoint or target.config.model.path
    log.info(
        "Model: %s (%s, %s), on %d x %s.", weights, model.arch.family, layout.dtype, layout.mesh.size, layout.platform
    )
    _warn_if_too_large(model, spec)
    log.info("Each data shard has %d slots and a cache of %s tokens.", spec.slots, f"{spec.pages * spec.page_size:,}")
    log.info(
        "Limits: %s tokens in a sequence, %s bytes in a request, and %s requests at once.",
        *(f"{n:,}" for n in (spec.longest_sequence, most_body_bytes(spec.longest_sequence), access.most_requests)),
    )
    if not access.on_loopback and not access.has_key:
        log.warning("%s is not set, so anyone who can reach this server can chat with it.", API_KEY_VARIABLE)
    try:
        _ = chats.chat
    except UserError as error:
        log.warning("This server will refuse chats. %s", error)
    log.info("Loading the weights and compiling, which can take minutes.")


async def _run(
    hosts: Hosts[ServingWorker],
    service: Service,
    fleet: FleetRoutes,
    target: Target,
    app: web.Application,
    address: Address,
    bound: socket.socket,
) -> None:
    await hosts.worker.call(ServingWorker.build, service.spec, target.checkpoint)
    await service.open()
    raise_open_file_limit()
    # A request is cancelled when its client leaves, which frees its pages.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_SECONDS_TO_ANSWER)
    await runner.setup()
    url = address.url_of(bound)
    with hosts.catching_stop_signals():
        try:
            address.listen(bound)
            await web.SockSite(runner, bound, backlog=BACKLOG).start()
            with address.listed(url):
                log.info("Serving %s at %s/v1.", target.name, url)
                print(url, flush=True)
                while not hosts.stop_signal and not service.failure:
                    await asyncio.sleep(0.1)
                await fleet.stop()  # while it is still listed, or the trainer would not read the replies
        finally:
            await service.close()
            await runner.cleanup()
    raise service.failure or Stopped("The server has stopped.", 128 + hosts.stop_signal)
