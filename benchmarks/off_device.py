"""The rows of `padding.py` and `host.py`, which need no model."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import FIRST_RELEASE, PLAIN_ALLOCATOR, Bench
from benchmarks.table import Line, ratio, spread

MOST_PADDING = 0.03
HOST_TARGET = 0.5
MOST_GROWTH = 12  # for ten times the work: linear, with room for noise


def padding_row(bench: Bench) -> Iterator[Line]:
    share = bench.call("padding", "benchmarks.padding", {"smoke": bench.smoke})["padding"]
    work = "Padding of the worst preset, long-tailed lengths in a full-size batch"
    yield Line(work, f"{share:.2%} of tokens", target=f"under {MOST_PADDING:.0%}", met=share < MOST_PADDING)


def host_row(bench: Bench) -> Iterator[Line]:
    prompts, length = (2, 256) if bench.smoke else (128, 8192)
    work = {"prompts": prompts, "length": length, "steps": bench.steps + 1}  # The first starts the reward's workers.
    # Batches of this size run on an accelerator, whose host keeps no freed memory.
    side = partial(bench.function, variables=PLAIN_ALLOCATOR)
    sides = [
        side("host work", "benchmarks.host", work),
        side("host work, ten times", "benchmarks.host", work | {"prompts": 10 * prompts}),
    ]
    if bench.peers:
        name = f"host work, at {FIRST_RELEASE}"
        sides.append(side(name, "benchmarks.peers.released_host", work, root=bench.first_release))
    results = bench.take_turns(sides, bench.steps + 1)
    ours, ten, *released = ([step["total"] for step in result["steps"][1:]] for result in results)

    seconds = spread(ours, ".2f", " s")
    title = "Host work, 1,024 responses of 8k tokens, until the logs are written"
    line = Line(title, seconds, target=f"{HOST_TARGET}x {FIRST_RELEASE}'s time")
    for before in released:
        share, text = ratio(ours, before)
        against = f"{FIRST_RELEASE}: {spread(before, '.2f', ' s')}"
        line = line._replace(against=against, ratio=text, met=share <= HOST_TARGET)
    yield line
    in_the_loop = [step["in_the_loop"] for step in results[0]["steps"][1:]]
    yield Line("Of that, what the loop waits for", spread(in_the_loop, ".2f", " s"))
    growth, text = ratio(ten, ours)
    linear = f"linear: at most {MOST_GROWTH}x"
    yield Line("Ten times that work", spread(ten, ".2f", " s"), seconds, text, linear, growth <= MOST_GROWTH)
