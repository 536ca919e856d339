"""A whole GRPO step of SmolLM2-135M against TRL's: 4 GSM8K prompts x 8 responses of up to 64 tokens."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import grpo, machine
from benchmarks.harness import Bench, Side
from benchmarks.table import Line, ratio

TARGET = 4
EMULATED = "torch emulates bfloat16 on this CPU, so this is not judged"


class Measured(NamedTuple):
    ours: grpo.Steps
    matmul_gflops: list[float]  # just after each of our timed steps
    theirs: grpo.Steps | None


def row(bench: Bench) -> Iterator[Line]:
    for dtype in bench.options.dtypes:
        ours, _, theirs = measured(bench, dtype)
        line = Line(f"GRPO step, {dtype}", str(ours), target=f"{TARGET}x TRL")
        if theirs:
            speed, text = ratio(theirs.seconds, ours.seconds)
            line = line._replace(against=f"TRL: {theirs}", ratio=text, met=speed >= TARGET)
        yield unjudged_if_emulated(bench, dtype, line)


def measured(bench: Bench, dtype: str) -> Measured:
    """One run of jaxrl serves this row and the `train` row."""
    work = grpo.gsm8k(bench, dtype)
    sides: list[Side] = [grpo.ours(bench, work), machine.matmul_side(bench, dtype)]
    if "trl" in bench.options.rows and runs_trl(bench, dtype):
        sides.append(grpo.theirs(bench, work, "trl"))
    ours, matmul, *theirs = bench.take_turns(sides, bench.steps + 1)
    gflops = [step["gflops"] for step in matmul["steps"][1:]]
    return Measured(grpo.Steps(ours), gflops, grpo.Steps(theirs[0]) if theirs else None)


def runs_trl(bench: Bench, dtype: str) -> bool:
    """An emulated step is very slow, so it runs only if `--dtype` asks for it."""
    return bench.peers and (not _is_emulated(bench, dtype) or bench.options.dtype == dtype)


def unjudged_if_emulated(bench: Bench, dtype: str, line: Line) -> Line:
    if not _is_emulated(bench, dtype):
        return line
    return line._replace(against=f"{line.against or 'TRL: not run'}; {EMULATED}", target="", met=None)


def _is_emulated(bench: Bench, dtype: str) -> bool:
    return dtype == "bfloat16" and not bench.cpu.bfloat16
