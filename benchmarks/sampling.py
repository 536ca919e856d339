"""Sampling with default settings on all of GSM8K: against the first release, and with a long row in the file."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks import grpo
from benchmarks.environments import ROOT, Failed
from benchmarks.harness import Bench
from benchmarks.table import Line, ratio, spread

FIRST_RELEASE = "e60d441"
TARGET = 0.6
MOST_CHANGE = 0.05
LONG_PROMPT_WORDS = 970  # one token each; the chat template adds 30


def row(bench: Bench) -> Iterator[Line]:
    work = grpo.gsm8k(bench, "float32")
    ours = grpo.ours(bench, work)
    sampling = ours.each("time/sample")
    line = Line("Sampling in a GRPO step", spread(sampling, ".1f", " s"), target=f"{TARGET}x {FIRST_RELEASE}'s time")
    if bench.peers:
        before = grpo.ours(bench, work._replace(name=f"{work.name}, at {FIRST_RELEASE}"), _checkout(bench))
        share, text = ratio(sampling, before.each("time/sample"))
        line = line._replace(against=spread(before.each("time/sample"), ".1f", " s"), ratio=text, met=share <= TARGET)
    yield line

    longer = grpo.ours(bench, work._replace(name=f"{work.name}, with a long row", data=_with_long_row(bench, work)))
    for name, key in (("Its sampling", "time/sample"), ("The whole step", "time/step")):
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


def _checkout(bench: Bench) -> Path:
    folder = bench.folder()
    for command in (["clone", "--shared", "--no-checkout", ROOT, folder], ["-C", folder, "checkout", FIRST_RELEASE]):
        done = subprocess.run(["git", *command], capture_output=True, text=True)
        if done.returncode:
            raise Failed(f"Cannot check out {FIRST_RELEASE}: {done.stderr}")
    return folder
