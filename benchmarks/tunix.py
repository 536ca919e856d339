"""The float32 step of the `trl` row against Tunix's, whose Llama has no separate compute type.

Keeping freed memory trades memory for speed, so Tunix has a row with each allocator. Neither shares the `trl`
row's run: jaxrl, TRL and Tunix together need 25 GiB.
"""

from collections.abc import Iterator

from benchmarks import grpo
from benchmarks.harness import PLAIN_ALLOCATOR, Bench, Variables
from benchmarks.table import Line, ratio

SPEED = 3.5
MEMORY = 0.5


def row(bench: Bench) -> Iterator[Line]:
    ours, theirs = _measured(bench, "keeping freed memory", None)
    yield _step_line("GRPO step, float32", "Tunix", ours, theirs)


def memory_row(bench: Bench) -> Iterator[Line]:
    ours, theirs = _measured(bench, "plain allocator", PLAIN_ALLOCATOR)
    peer = "Tunix, with its leaner allocator"
    yield _step_line("GRPO step, float32", peer, ours, theirs)
    line = Line("Its peak memory", f"{ours.peak_gib:.2f} GiB", target=f"at most {MEMORY}x Tunix")
    if theirs:
        share = ours.peak_gib / theirs.peak_gib
        line = line._replace(against=f"{peer}: {theirs.peak_gib:.2f} GiB", ratio=f"{share:.2f}x", met=share <= MEMORY)
    yield line


def _measured(bench: Bench, allocator: str, variables: Variables) -> tuple[grpo.Steps, grpo.Steps | None]:
    work = grpo.gsm8k(bench, "float32")
    if not bench.peers:
        return grpo.take_turns(bench, grpo.ours(bench, work))[0], None
    work = work._replace(name=f"{work.name} (Tunix's row, {allocator})")
    ours, theirs = grpo.take_turns(bench, grpo.ours(bench, work), grpo.theirs(bench, work, "tunix", variables))
    return ours, theirs


def _step_line(work: str, peer: str, ours: grpo.Steps, theirs: grpo.Steps | None) -> Line:
    line = Line(work, str(ours), target=f"{SPEED}x Tunix")
    if not theirs:
        return line
    speed, text = ratio(theirs.seconds, ours.seconds)
    return line._replace(against=f"{peer}: {theirs}", ratio=text, met=speed >= SPEED)
