"""Long responses of uneven length against TRL, where sharing a prompt saves little.

Each token ends its response with the same chance, so lengths are geometric: their mean is 179, and 7% reach the limit.
The two sides draw their own, so the ratio is of new tokens a second.
"""

from collections.abc import Iterator
from operator import truediv

from benchmarks import grpo, models
from benchmarks.harness import Bench
from benchmarks.table import Line, ratio

SHAPE = models.Shape(width=384, layers=3, vocab=4096, stop_chance=1 / 192, prompt_tokens=32)
TARGET = 3


def row(bench: Bench) -> Iterator[Line]:
    shape, new_tokens = (models.TINY, 32) if bench.smoke else (SHAPE, 512)
    work = grpo.Work("long responses", **models.random_model(bench, shape), new_tokens=new_tokens)
    peers = [grpo.theirs(bench, work, "trl")] if bench.peers else []
    ours, *others = grpo.take_turns(bench, grpo.ours(bench, work), *peers)
    line = Line(f"GRPO step, uneven responses of up to {new_tokens} tokens", str(ours), target=f"{TARGET}x TRL")
    for theirs in others:
        speed, text = ratio(*(list(map(truediv, side.tokens, side.seconds)) for side in (ours, theirs)))
        line = line._replace(against=f"TRL: {theirs}", ratio=f"{text} in tokens/s", met=speed >= TARGET)
    yield line
