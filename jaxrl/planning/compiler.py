"""Asks the compiler how much memory one of a run's real programs needs on each device.

The TPU compiler has placed every buffer within seconds, and then spends minutes on generating code. So it runs in a
process of its own, which ends as soon as the compiler has written its report on those buffers.
"""

import importlib.util
import numbers
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import NamedTuple, NoReturn

import jax
from jax.stages import Lowered

from jaxrl.config import Config, settings
from jaxrl.config.values import is_rows_in_memory
from jaxrl.models.architecture import Architecture
from jaxrl.planning import shapes, tracing
from jaxrl.planning.estimate import room_for_sampler
from jaxrl.planning.hardware import Hardware
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.samplers.embedded.devices import Devices
from jaxrl.telemetry.chips import GIB

_DEVICE_TOTAL = re.compile(r"Memory Space: default.*\nTotal bytes: (\d+) ")
_TOO_LARGE = re.compile(r"Used ([\d.]+)G of [\d.]+G hbm")


class CompileFailed(Exception):
    """The compiler's process ended with no figure."""


class _Request(NamedTuple):
    """What the compiler's process is to compile."""

    config: Config
    arch: Architecture
    hardware: Hardware
    longest_prompt: int
    phase: str


def why_not_compiled(hardware: Hardware) -> str | None:
    """Why this machine cannot compile for `hardware`, or None if it can."""
    if hardware.platform == "gpu":
        return "XLA compiles for a GPU only where there is one"
    if hardware.platform == "tpu" and not importlib.util.find_spec("libtpu"):
        return "the TPU compiler comes with the `tpu` extra, which is not installed"
    return None


def compiled_bytes(
    config: Config, arch: Architecture, hardware: Hardware, longest_prompt: int, phase: str, *, whole: bool = False
) -> int:
    """Bytes of the arguments and scratch of the train step or, for the phase `rollout`, of decoding.

    `whole` lets the compiler finish.
    """
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(hardware.devices if hardware.platform == "cpu" else 1),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    request = _Request(portable_config(config), arch, hardware, longest_prompt, phase)
    with tempfile.TemporaryDirectory() as folder:
        message = pickle.dumps((request, None if whole else Path(folder)))
        done = subprocess.run([sys.executable, "-m", __name__], input=message, env=environment, capture_output=True)
    if not done.returncode:
        return int(done.stdout.split()[-1])
    errors = done.stderr.decode(errors="replace").strip()
    if too_large := _TOO_LARGE.search(errors):
        return round(float(too_large[1]) * GIB)
    causes = re.findall(r"^[\w.]*(?:Error|Exception): .*", errors, re.MULTILINE) or errors.splitlines()
    raise CompileFailed(causes[-1][:300] if causes else f"its process ended with code {done.returncode}")


def portable_config(config: Config) -> Config:
    """A copy that compiles to the same shapes, but holds only plain data, so that another process can be given it.

    An objective that is a Python object, or takes one, gives way to PPO's. Each needs only a few numbers for a token.
    """
    portable = Config()
    for key, field, value in settings(config):
        section = reduce(getattr, key.split(".")[:-1], portable)
        setattr(section, field.name, _portable(value))
    if not _is_plain([config.algorithm.objective, config.algorithm.objective_args]):
        portable.algorithm.objective = "ppo"
        portable.algorithm.objective_args = {}
    return portable


def _portable(value: object) -> object:
    """Puts a name in the place of each function, table of rows and other object in a setting."""
    if callable(value):
        return "in_memory.py:function"
    if isinstance(value, Mapping):
        return {key: _portable(item) for key, item in value.items() if _is_plain(key)}
    if is_rows_in_memory(value) and len(value):
        return "in_memory"
    return value if _is_plain(value) else "in_memory"


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return type(value) is dict and _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(_is_plain, value))
    return value is None or isinstance(value, str | numbers.Real)


def _lower(request: _Request) -> Lowered:
    config, arch, hardware, longest_prompt, phase = request
    devices = None
    if hardware.platform == "tpu":
        topology = hardware.topology if hardware.chips > 1 else "2x2"  # the compiler describes only whole hosts
        devices = tracing.tpu_devices(f"{hardware.chip}:{topology}", hardware.slices)[: hardware.devices]
    model = shapes.build_model(config, arch, devices)
    if phase == "rollout":
        longest = shapes.sampling_limits(config, arch, longest_prompt).sequence
        spec = sampler_spec(config, model, longest, (0,), room_for_sampler(config, model, hardware.capacity))
        return Devices(model, spec).trace_decode(spec.slots).lower()
    return tracing.trace_train_step(model, config, shapes.packing_spec(config, model, longest_prompt)).lower()


def _answer_from_report(folder: Path) -> NoReturn:
    """Waits for the compiler's report on its buffers to appear in `folder`."""
    while True:
        for report in folder.glob("*memory-usage-report.txt"):
            if total := _DEVICE_TOTAL.search(report.read_text()):
                _answer(int(total[1]))
        time.sleep(0.1)


def _answer(size: int) -> NoReturn:
    """Prints the figure for the parent, and ends this process."""
    print(f"\n{size}", flush=True)
    os._exit(0)  # a compile cannot be interrupted


def _main() -> NoReturn:
    request, folder = pickle.load(sys.stdin.buffer)
    hardware = request.hardware
    if request.config.model.dtype == "float32" and hardware.platform != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")  # as in training
    lowered = _lower(request)
    options: dict[str, str | bool] = {}
    if folder:
        options = {"xla_dump_to": str(folder), "xla_dump_hlo_as_text": True}
        threading.Thread(target=_answer_from_report, args=(folder,), daemon=True).start()
    memory = lowered.compile(options).memory_analysis()
    assert memory is not None
    if hardware.platform == "cpu":
        _answer(memory.argument_size_in_bytes + memory.temp_size_in_bytes)
    _answer(memory.peak_memory_in_bytes - memory.host_argument_size_in_bytes - memory.host_temp_size_in_bytes)


if __name__ == "__main__":
    _main()
