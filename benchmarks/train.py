"""The `trl` row's train step, as a share of this machine's matmul speed.

Only useful FLOPs count, as in `jaxrl/telemetry/utilization.py`: no padding, and a shared prompt once.
"""

from collections.abc import Iterator
from statistics import fmean

from benchmarks import grpo, machine
from benchmarks.harness import Bench
from benchmarks.table import Line, spread

TARGET = 0.6


def row(bench: Bench) -> Iterator[Line]:
    for dtype in bench.options.dtypes:
        steps, limit = grpo.ours(bench, grpo.gsm8k(bench, dtype)), max(machine.limits(bench)[dtype])
        gflops = [1e3 * tflops for tflops in steps.each("time/mfu")]
        shares = [speed / limit for speed in gflops]
        ours = f"{spread(steps.each('time/train'), '.1f', ' s')}, {fmean(gflops):.0f} useful GFLOP/s"
        against, met = f"matmul: {limit:.0f} GFLOP/s", fmean(shares) >= TARGET
        yield Line(f"Train step alone, {dtype}", ours, against, spread(shares, ".0%"), f"{TARGET:.0%}", met)
