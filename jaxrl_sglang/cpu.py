"""An SGLang platform for any CPU. SGLang's built-in one needs Intel's AMX; this uses its plain torch kernels."""

from types import ModuleType

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform


class PlainCpu(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    def empty_cache(self) -> None:
        """Does nothing. The default collects garbage, which would take longer than the rest of a sync."""

    def init_backend(self) -> None:
        """Replaces the CUDA calls that recording routes and releasing memory make even on a CPU."""
        from sglang.srt.mem_cache.pool_host import common

        common.ALLOC_MEMORY_FUNCS["cpu"] = _unpinned
        torch.get_device_module = _cpu_module


def _unpinned(shape: tuple[int, ...], dtype: torch.dtype, **_: object) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


def _cpu_module(device: object = None) -> ModuleType:
    return torch.cpu
