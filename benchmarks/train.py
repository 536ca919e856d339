"""The `trl` row's train step, as a share of the machine's matmul speed just after each step.

Only useful FLOPs count, as in `jaxrl/telemetry/utilization.py`: no padding, and a shared prompt once.
"""

from collections.abc import Iterator
from statistics import fmean

from benchmarks import trl
from benchmarks.harness import Bench
from benchmarks.table import Line, spread

TARGETS = {"float32": 0.75, "bfloat16": 0.6}


def row(bench: Bench) -> Iterator[Line]:
    for dtype in bench.options.dtypes:
        steps, limits, _ = trl.measured(bench, dtype)
        gflops = [1e3 * tflops for tflops in steps.each("time/mfu")]
        shares = [speed / limit for speed, limit in zip(gflops, limits, strict=True)]
        yield Line(
            f"Train step alone, {dtype}",
            f"{spread(steps.each('time/train'), '.1f', ' s')}, {fmean(gflops):.0f} useful GFLOP/s",
            f"matmul: {spread(limits, '.0f', ' GFLOP/s')}",
            spread(shares, ".0%"),
            f"{TARGETS[dtype]:.0%}",
            fmean(shares) >= TARGETS[dtype],
        )
