"""Reads how much memory this host's devices use, in the way that each platform allows."""

import ctypes
import logging
import mmap
import os
import resource
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jax
import psutil

from jaxrl.telemetry.chips import MIB

log = logging.getLogger("jaxrl")

_RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Level(NamedTuple):
    """How full one memory is, in MiB."""

    used: int
    capacity: int
    high_water: int = 0  # the most ever used, where the source keeps it


class Reading(NamedTuple):
    """One device at one moment."""

    number: int  # of the device on its host
    device: Level  # the whole card where the driver says, and otherwise the same as `allocator`
    allocator: Level | None = None  # JAX's own
    utilization: int | None = None  # in percent


def host_capacity() -> int:
    """Returns the bytes of this machine's memory, or of its container's."""
    limits = [psutil.virtual_memory().total]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


class Gauges:
    """Reads the memory of some devices, and of this process."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._capacity = host_capacity() // MIB
        self._statm: int | None = None
        if sys.platform == "linux":  # psutil would open this file anew for each sample, at most of a sample's cost
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)
            weakref.finalize(self, os.close, self._statm)
        # CPU devices share the process's memory, and their allocator keeps no figures.
        self._devices = [_gauge(i, device) for i, device in enumerate(devices) if device.platform != "cpu"]

    def read(self, *, thorough: bool = True) -> tuple[list[Reading], Level]:
        """Returns a reading of each device, and the resident memory of this process.

        Only a `thorough` reading has the process's high-water mark, which costs a walk over all its threads.
        """
        most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RUSAGE_UNIT if thorough else 0
        host = Level(_mib(self._resident()), self._capacity, _mib(most))
        return [read() for read in self._devices] or [Reading(0, host)], host

    def _resident(self) -> int:
        if self._statm is None:
            return psutil.Process().memory_info().rss
        return int(os.pread(self._statm, 128, 0).split()[1]) * mmap.PAGESIZE


def _gauge(number: int, device: jax.Device) -> Callable[[], Reading]:
    """Returns a function that reads one device: through NVML where that works, and otherwise from JAX's allocator."""
    if device.platform == "gpu":
        try:
            import pynvml

            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(_bus_id(device.local_hardware_id))
            gauge = partial(_read_nvml, pynvml, handle, pynvml.nvmlDeviceGetIndex(handle), device)
            gauge()
            return gauge
        except Exception as error:  # no package, another maker's GPU, or a MIG slice
            log.warning("NVML cannot read GPU %d (%s), so its memory figures are JAX's own.", number, error)
    return partial(_read_allocator, number, device)


def _bus_id(ordinal: int) -> str:
    """Returns a GPU's PCI address. CUDA numbers the visible GPUs in its own order, and NVML all of them in another."""
    cuda = ctypes.CDLL("libcuda.so.1")
    device = ctypes.c_int()
    text = ctypes.create_string_buffer(32)
    code = cuda.cuDeviceGet(ctypes.byref(device), ordinal)
    if code == 0:
        code = cuda.cuDeviceGetPCIBusId(text, len(text), device)
    if code != 0:
        raise OSError(f"CUDA error {code}")
    return text.value.decode()


def _read_nvml(nvml: ModuleType, handle: object, number: int, device: jax.Device) -> Reading:
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    busy = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
    return Reading(number, Level(_mib(memory.used), _mib(memory.total)), _allocator(device), busy)


def _read_allocator(number: int, device: jax.Device) -> Reading:
    level = _allocator(device)
    return Reading(number, level or Level(0, 0), level)


def _allocator(device: jax.Device) -> Level | None:
    stats = device.memory_stats()
    if not stats:
        return None  # the allocator of a colocated run keeps no figures
    # A TPU counts the temporaries of a running program as reserved, not as in use.
    used = stats["bytes_in_use"] + stats.get("bytes_reserved", 0)
    return Level(_mib(used), _mib(stats.get("bytes_limit", 0)), _mib(stats.get("peak_bytes_in_use", 0)))


def _mib(size: int) -> int:
    return round(size / MIB)
