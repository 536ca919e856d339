"""What the memory sampler costs and what it catches, and the audit's own memory on a day-long trace.

python benchmarks/studies/telemetry.py [overhead] [spike] [day]
"""

import argparse
import contextlib
import csv
import io
import mmap
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from etils import epath

from jaxrl.config import Config, MemoryConfig
from jaxrl.learner.learner import Learner
from jaxrl.learner.optimizer import TrainState
from jaxrl.learner.packing import pack
from jaxrl.learner.state import describe_state
from jaxrl.models import weights
from jaxrl.models.families import read_architecture
from jaxrl.planning import shapes
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.types import Sequence
from jaxrl.telemetry.audit import audit_memory
from jaxrl.telemetry.chips import MIB
from jaxrl.telemetry.memory import MemoryMonitor

# Two of SmolLM2-135M's layers: steps that are short enough to time in many pairs.
SMALL = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
PAIRS = 30
DAY = 24 * 3600 * 100  # samples at 10 ms


def overhead(folder: Path) -> None:
    """Times real updates with and without the sampler, in turn."""
    config, rng = Config(memory=MemoryConfig(remat="none")), np.random.default_rng(0)
    model = shapes.build_model(config, read_architecture(SMALL))
    spec, described, zeros = shapes.packing_spec(config, model, 16), describe_state(model, config), np.zeros(16)
    ids = rng.integers(model.arch.vocab, size=(32, 2, 16), dtype=np.int32)
    batch = pack(
        [Trajectory((Sequence(*x, zeros, zeros == 0, zeros, "stop"),)) for x in ids], rng.normal(size=32), spec
    )
    state = TrainState(weights.random(described.params), weights.zeros(described.adam))
    learner = Learner(model, config, spec.capacity, state, {}, {})

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time()])

    def step(period_ms: float) -> np.ndarray:
        with MemoryMonitor(epath.Path(folder), period_ms):
            started = clocks()
            learner.stage(batch)
            learner.update()
            return clocks() - started

    step(0)
    times = [{period: step(period) for period in ((0, 10), (10, 0))[i % 2]} for i in range(PAIRS)]
    for i, clock in enumerate(("wall", "CPU")):
        costs, usual = [pair[10][i] / pair[0][i] - 1 for pair in times], statistics.median(pair[0][i] for pair in times)
        mean, error = statistics.fmean(costs), statistics.stdev(costs) / PAIRS**0.5
        print(f"A step of {usual:.2f} s of {clock} time takes {mean:+.1%} (standard error {error:.1%})")
    with MemoryMonitor(epath.Path(folder), 10):
        started = time.process_time()
        time.sleep(5)
        print(f"Alone, the sampler takes {(time.process_time() - started) / 5:.2%} of one core")


def spike(folder: Path) -> None:
    """Really allocates 16 MiB for 30 ms, in a process that otherwise stands still."""
    with MemoryMonitor(epath.Path(folder), 10) as monitor:
        monitor.enter(1, "rollout")
        time.sleep(0.5)
        monitor.enter(1, "weight_sync")
        started = time.monotonic()
        with mmap.mmap(-1, 16 * MIB, flags=mmap.MAP_PRIVATE) as block:
            np.frombuffer(block, np.uint8).fill(1)
            filled = time.monotonic()
            time.sleep(0.03)
            rose, stood = filled - started, time.monotonic() - filled
        monitor.enter(1, "actor_update")
        time.sleep(0.5)
    print(f"The spike rose for {1000 * rose:.0f} ms and stood for {1000 * stood:.0f} ms")
    with contextlib.redirect_stdout(io.StringIO()) as out:
        audit_memory(str(folder))
    rows = list(csv.DictReader(out.getvalue().splitlines()))
    for interval in ("20", "50", "100", "200"):
        missed = [float(row["peak_underestimate_mib"]) for row in rows if row["interval_ms"] == interval]
        print(
            f"At {interval} ms, {sum(m < 2 for m in missed)} of {len(missed)} offsets catch it, {max(missed)} MiB off"
        )


def day(folder: Path) -> None:
    """A day's samples, taken as fast as they will go, and then audited."""
    resident = []
    with MemoryMonitor(epath.Path(folder), 10) as monitor:
        reading = monitor._gauges.read()
        monitor._gauges.read = lambda **_: reading  # the system calls would take minutes
        for _ in range(10):
            for _ in range(DAY // 10):
                monitor._poll()
            resident.append(psutil.Process().memory_info().rss // MIB)
    print(f"Resident MiB after each tenth of {DAY:,} samples: {resident}")
    # A process starts with its parent's peak, so the audit gets a small parent of its own.
    audit = [sys.executable, "-c", "import sys, jaxrl.cli; jaxrl.cli.main()", "audit-memory", folder]
    watch = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    started = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    *rows, peak = subprocess.check_output([sys.executable, "-c", watch, *audit], text=True).splitlines()
    taken, size = (
        resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - started,
        (folder / "memory.csv").stat().st_size,
    )
    print(f"The audit of its {size // MIB} MiB: {len(rows) - 1} rows, {int(peak) // 1024} MiB resident, {taken:.0f} s")


def main() -> None:
    parts = {part.__name__: part for part in (overhead, spike, day)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(parts)}")
    for name in parser.parse_args().parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
