"""Asks the compiler how much memory one of a run's real programs needs on each device.

The TPU compiler has placed every buffer within seconds, and then spends minutes on generating code. So it runs in a
process of its own, which ends as soon as the compiler has written its report on those buffers.
"""

import importlib.util
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

import jax

from jaxrl.config import Config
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
    pass


def why_not_compiled(hardware: Hardware) -> str | None:
    if hardware.platform == "gpu":
        return "XLA compiles for a GPU only where there is one"
    if hardware.platform == "tpu" and not importlib.util.find_spec("libtpu"):
        return "the TPU compiler comes with the `tpu` extra, which is not installed"
    return None


def compiled_bytes(
    config: Config, arch: Architecture, hardware: Hardware, prompt: int, phase: str, *, whole: bool = False
) -> int:
    """Arguments and scratch of the train step or, for `rollout`, of decoding. `whole` lets the compiler finish."""
    own = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
    own["JAX_NUM_CPU_DEVICES"] = str(hardware.devices if hardware.platform == "cpu" else 1)
    with tempfile.TemporaryDirectory() as folder:
        task = pickle.dumps((config, arch, hardware, prompt, phase, None if whole else Path(folder)))
        done = subprocess.run([sys.executable, "-m", __name__], input=task, env=os.environ | own, capture_output=True)
    if not done.returncode:
        return int(done.stdout.split()[-1])
    errors = done.stderr.decode(errors="replace").strip()
    if too_large := _TOO_LARGE.search(errors):
        return round(float(too_large[1]) * GIB)
    causes = re.findall(r"^[\w.]*(?:Error|Exception): .*", errors, re.MULTILINE) or errors.splitlines()
    raise CompileFailed(causes[-1][:300] if causes else f"its process ended with code {done.returncode}")


def _lower(config: Config, arch: Architecture, hardware: Hardware, prompt: int, phase: str) -> Any:
    devices = None
    if hardware.platform == "tpu":
        topology = hardware.topology if hardware.chips > 1 else "2x2"  # the compiler describes only whole hosts
        devices = tracing.tpu_devices(f"{hardware.chip}:{topology}", hardware.slices)[: hardware.devices]
    model = shapes.build_model(config, arch, devices)
    if phase == "rollout":
        longest = shapes.sampling_limits(config, arch, prompt).sequence
        spec = sampler_spec(config, model, longest, (0,), room_for_sampler(config, model, hardware.capacity))
        return Devices(model, spec).trace_decode(spec.slots).lower()
    return tracing.trace_train_step(model, config, shapes.packing_spec(config, model, prompt)).lower()


def _watch(folder: Path) -> NoReturn:
    while True:
        for report in folder.glob("*memory-usage-report.txt"):
            if total := _DEVICE_TOTAL.search(report.read_text()):
                _answer(int(total[1]))
        time.sleep(0.1)


def _answer(size: int) -> NoReturn:
    print(f"\n{size}", flush=True)
    os._exit(0)  # a compile cannot be interrupted


def _main() -> NoReturn:
    config, arch, hardware, prompt, phase, folder = pickle.load(sys.stdin.buffer)
    if config.model.dtype == "float32" and hardware.platform != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")  # as in training
    lowered, options = _lower(config, arch, hardware, prompt, phase), {}
    if folder:
        options = {"xla_dump_to": str(folder), "xla_dump_hlo_as_text": True}
        threading.Thread(target=_watch, args=(folder,), daemon=True).start()
    memory = lowered.compile(options).memory_analysis()
    if hardware.platform == "cpu":
        _answer(memory.argument_size_in_bytes + memory.temp_size_in_bytes)
    _answer(memory.peak_memory_in_bytes - memory.host_argument_size_in_bytes - memory.host_temp_size_in_bytes)


if __name__ == "__main__":
    _main()
