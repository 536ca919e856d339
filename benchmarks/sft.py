"""A step of supervised fine-tuning of SmolLM2-135M against TRL's: 8 conversations of uneven lengths.

Both sides keep their defaults, which recompute each layer. They get the same type, batch size and rows, in one order.
"""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks import models, trl
from benchmarks.harness import Bench, Result
from benchmarks.table import Line, ratio, spread

TARGET = 1.5
BATCH_SIZE = 8  # TRL's default
_PEER = "benchmarks.peers.trl_sft"
_MODES = {"TRL": False, "TRL, padding-free": True}
_ROWS = 256
# Words in a conversation are log-normal, as the lengths of chats roughly are. They are few so that a CPU can run this.
_MEDIAN_WORDS = 50
_SIGMA = 0.9
_MOST_WORDS = 300
# SmolLM2's own template, with the marks that TRL needs.
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content + '<|im_end|>' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_SMOKE_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }} </s>{% endgeneration %} "
    "{% else %}{{ m.content }} {% endif %}{% endfor %}"
)


def row(bench: Bench) -> Iterator[Line]:
    model = models.random_model(bench, models.TINY)["model"] if bench.smoke else models.smollm(bench)
    folder = bench.folder()
    template = folder / "template.jinja"
    template.write_text(_SMOKE_TEMPLATE if bench.smoke else _TEMPLATE)
    data = _write_conversations(folder / "chats.jsonl", _words(bench))
    for dtype in bench.options.dtypes:
        settings = {
            "steps": 10**6,  # the last step would save a checkpoint, as TRL does not
            "checkpoint.every": 0,
            "model.path": model,
            "model.dtype": dtype,
            "data.train": data,
            "data.eval": "",
            "data.shuffle": False,
            "data.chat_template": template,
            "sft.batch_size": BATCH_SIZE,
        }
        work = {"model": model, "data": str(data), "template": template.read_text(), "dtype": dtype}
        modes = _MODES if trl.runs_trl(bench, dtype) else {}
        sides = [bench.trainer(f"jaxrl: SFT, {dtype}", settings, recipe="sft")]
        for mode, padding_free in modes.items():
            arguments = {**work, "batch_size": BATCH_SIZE, "padding_free": padding_free, "steps": bench.steps + 1}
            sides.append(bench.function(f"{mode}: SFT, {dtype}", _PEER, arguments, environment="trl"))
        ours, *others = bench.take_turns(sides, bench.steps + 1)
        line = Line(f"SFT step, {dtype}", _describe(ours), target=f"{TARGET}x TRL")
        if not others:
            yield trl.unjudged_if_emulated(bench, dtype, line)
        for (mode, padding_free), theirs in zip(modes.items(), others, strict=True):
            speed, text = ratio(_timed(theirs, "seconds"), _timed(ours, "seconds"))
            compared = line._replace(against=f"{mode}: {_describe(theirs)}", ratio=text)
            judged = compared._replace(target="") if padding_free else compared._replace(met=speed >= TARGET)
            yield trl.unjudged_if_emulated(bench, dtype, judged)


def _timed(result: Result, key: str) -> list[float]:
    return [step[key] for step in result["steps"][1:]]


def _describe(result: Result) -> str:
    return (
        f"{spread(_timed(result, 'seconds'), '.1f', ' s')}, {fmean(_timed(result, 'tokens/trained')):,.0f} tokens "
        f"in the loss, {fmean(_timed(result, 'tokens/padding')):.0%} padding, {result['peak_gib']:.1f} GiB"
    )


def _words(bench: Bench) -> Iterator[str]:
    if bench.smoke:
        return itertools.cycle(f"w{number}" for number in range(2, 99))
    lines = bench.options.gsm8k.read_text().splitlines()
    return (word for line in lines for word in json.loads(line)["question"].split())


def _write_conversations(file: Path, words: Iterator[str]) -> Path:
    """Each has one to three exchanges, and the assistant says two thirds of the words."""
    rng = random.Random(0)
    with file.open("w") as stream:
        for _ in range(_ROWS):
            total = min(_MEDIAN_WORDS * rng.lognormvariate(0, _SIGMA), _MOST_WORDS)
            exchanges = rng.randint(1, 3)
            asked = max(1, round(total / exchanges / 3))
            messages = [
                {"role": role, "content": " ".join(itertools.islice(words, count))}
                for role, count in [("user", asked), ("assistant", 2 * asked)] * exchanges
            ]
            print(json.dumps({"messages": messages}), file=stream)
    return file
