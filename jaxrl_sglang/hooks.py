"""Hooks around SGLang's own functions. Each gets the function that it wraps as `original`."""

from __future__ import annotations

import logging
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from jaxrl_sglang import ADMIN_KEY_VARIABLE, NARROW_ROUTES_VARIABLE, START_METHOD_VARIABLE, VERSION_PREFIX, health
from jaxrl_sglang.serve import cpu_platform

if TYPE_CHECKING:
    import torch
    from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqInput, ResumeMemoryOccupationReqInput
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    from sglang.srt.model_loader.loader import DefaultModelLoader

    from jaxrl_sglang.loading import Slices

log = logging.getLogger(__name__)

_RUNNER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_SCHEDULER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_MANAGER = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
_RESULTS = "sglang.srt.managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"

_slices: Slices | None = None  # this rank's part of the last version read


def register() -> None:
    """The plugin's entry point."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hooks = {
        "sglang.srt.entrypoints.http_server.launch_server": _launch_server,
        "sglang.srt.model_loader.loader.DefaultModelLoader._get_weights_iterator": _weights_iterator,
        f"{_RUNNER}.update_weights_from_disk": _update_weights,
        f"{_SCHEDULER}.release_memory_occupation": _change_memory(release=True),
        f"{_SCHEDULER}.resume_memory_occupation": _change_memory(release=False),
        f"{_MANAGER}.update_weights_from_disk": health.around_load,
        f"{_MANAGER}.release_memory_occupation": health.around_release,
        f"{_MANAGER}.resume_memory_occupation": health.around_resume,
    }
    if os.environ.get(START_METHOD_VARIABLE):
        hooks["sglang.srt.entrypoints.engine._set_envs_and_config"] = _set_start_method
    if os.environ.get(NARROW_ROUTES_VARIABLE):
        hooks[f"{_RESULTS}._maybe_collect_routed_experts"] = _narrow_routes
    if cpu_platform():
        hooks["sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend.__init__"] = _attend_to_latents
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _launch_server(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Adds the plugin's routes, and the admin key if there is one."""
    from sglang.srt.utils.auth import add_api_key_middleware

    from jaxrl_sglang.routes import app

    if key := os.environ.get(ADMIN_KEY_VARIABLE):
        # Not `--admin-api-key`: SGLang prints its arguments, and serves them at /server_info.
        add_api_key_middleware(app, api_key=None, admin_api_key=key)
    return original(*args, **kwargs)


def _set_start_method(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    original(*args, **kwargs)
    multiprocessing.set_start_method(os.environ[START_METHOD_VARIABLE], force=True)


def _attend_to_latents(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """Has latent attention prefill as it decodes: torch's backend reads the cached latents, and no expanded keys."""
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
    original(*args, **kwargs)


def _update_weights(
    original: Callable[..., tuple[bool, str]], updater: WeightUpdater, path: str, *args: object, **kwargs: object
) -> tuple[bool, str]:
    """Reads and checks a version on every rank, and only then lets SGLang update the weights."""
    if not path.startswith(VERSION_PREFIX):
        return original(updater, path, *args, **kwargs)
    import torch.distributed
    from sglang.srt.runtime_context import get_parallel

    group = get_parallel().tp_group
    failure = None
    try:
        _read_version(updater, path.removeprefix(VERSION_PREFIX), group.world_size)
    except Exception as error:  # anything that escapes ends the server
        log.exception("Cannot load %s", path)
        failure = str(error).partition(" [source locations")[0]
    # All ranks load, or none does.
    failures = [failure] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(failures, failure, group=group.cpu_group)
    if any(failures):
        return False, next(filter(None, failures))
    return original(updater, path, *args, **kwargs)


def _read_version(updater: WeightUpdater, location: str, ranks: int) -> None:
    """Brings this rank's slices of the version at `location` into host memory."""
    global _slices
    import torch
    from sglang.srt.model_loader.loader import DefaultModelLoader

    from jaxrl_sglang.loading import Slices
    from jaxrl_sglang.store import Store

    url, _, version = location.rpartition("/")
    store = Store(url)
    arrays = store.manifest(version).arrays
    if _slices is None or _slices.arrays != arrays:
        _slices = None
        model = updater.get_model()
        device = torch.device(updater.device)
        DefaultModelLoader.restore_weights_before_loading(model, device)  # some kernels keep a layout of their own
        try:
            _slices = Slices(model, arrays, ranks)
        finally:
            DefaultModelLoader.postprocess_weights(model, device)
    bytes_before = store.bytes_read()
    started = time.monotonic()
    _slices.read(store, version)
    held = sum(block.nbytes for block in _slices.blocks.values())
    read = store.bytes_read() - bytes_before
    seconds = time.monotonic() - started
    log.info("jaxrl: version %s: read %d bytes in %.3f s for this rank's %d.", version, read, seconds, held)


def _weights_iterator(
    original: Callable[..., Iterator[tuple[str, torch.Tensor]]],
    loader: DefaultModelLoader,
    source: DefaultModelLoader.Source,
    *args: object,
    **kwargs: object,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Gives SGLang's loader the slices that have been read, in place of a checkpoint's files."""
    if source.model_or_path.startswith(VERSION_PREFIX):
        assert _slices is not None
        return _slices.tensors()
    return original(loader, source, *args, **kwargs)


def _narrow_routes(original: Callable[..., None], processor: object, request: Req) -> None:
    """Casts a request's routed experts to the smallest type that holds them."""
    import torch

    original(processor, request)
    routes = request.routed_experts
    if routes is not None and routes.numel():
        request.routed_experts = routes.to(torch.uint8 if routes.max() < 256 else torch.int16)


def _change_memory(*, release: bool) -> Callable[..., object]:
    """A hook that makes releasing or resuming memory safe to repeat.

    Resuming twice would end the server, and a new trainer cannot know what state it was left in.
    """

    def hook(
        original: Callable[..., object],
        manager: SchedulerWeightUpdaterManager,
        request: ReleaseMemoryOccupationReqInput | ResumeMemoryOccupationReqInput,
    ) -> object:
        from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
        from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqOutput, ResumeMemoryOccupationReqOutput

        request.tags = [tag for tag in request.tags or GPU_MEMORY_ALL_TYPES if (tag in manager.offload_tags) != release]
        if request.tags:
            log.info("jaxrl: %s %s.", "releasing" if release else "resuming", ", ".join(request.tags))
            return original(manager, request)
        return ReleaseMemoryOccupationReqOutput() if release else ResumeMemoryOccupationReqOutput()

    return hook
