"""Sampling with default settings on all of GSM8K: against the first release, and with a long row in the file."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks import grpo
from benchmarks.harness import FIRST_RELEASE, Bench
from benchmarks.table import Line, ratio, spread

TARGET = 0.6
MOST_CHANGE = 0.05
LONG_PROMPT_WORDS = 970  # one token each; the chat template adds 30


def row(bench: Bench) -> Iterator[Line]:
    work = grpo.gsm8k(bench, "float32")._replace(name="sampling")
    with_long_row = work._replace(name="sampling, with a long row", data=_with_long_row(bench, work))
    sides = [grpo.ours(bench, work), grpo.ours(bench, with_long_row)]
    if bench.peers:
        sides.append(grpo.ours(bench, work._replace(name=f"sampling, at {FIRST_RELEASE}"), bench.first_release))
    ours, longer, *released = grpo.take_turns(bench, *sides)
    sampling = ours.each("time/sample")
    line = Line("Sampling in a GRPO step", spread(sampling, ".1f", " s"), target=f"{TARGET}x {FIRST_RELEASE}'s time")
    for before in released:
        share, text = ratio(sampling, before.each("time/sample"))
        line = line._replace(against=spread(before.each("time/sample"), ".1f", " s"), ratio=text, met=share <= TARGET)
    yield line

    for name, key in (("Its sampling", "time/sample"), ("The whole step", "seconds")):
        change, text = ratio(longer.each(key), ours.each(key))
        yield Line(
            f"{name}, with a 1,000-token prompt that is never drawn",
            spread(longer.each(key), ".1f", " s"),
            f"without it: {spread(ours.each(key), '.1f', ' s')}",
            text,
            f"within {MOST_CHANGE:.0%}",
            abs(change - 1) < MOST_CHANGE,
        )


def _with_long_row(bench: Bench, work: grpo.Work) -> str:
    file = bench.folder() / "questions.jsonl"
    long_row = json.dumps({"question": " ".join(["one"] * LONG_PROMPT_WORDS), "answer": "1"})
    file.write_text(f"{Path(work.data).read_text().rstrip()}\n{long_row}\n")
    return str(file)
