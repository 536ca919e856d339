"""jaxrl against its peers and against this machine's limits. Prints a Markdown table; a range is that of the repeats.

The sides of a comparison take turns, step by step, and all stay in memory.
Use an idle machine. --config.KEY=VALUE changes a setting on jaxrl's side, for tuning.
The exit code is 1 if a row could not be run, whatever the verdicts.
"""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks import (
    atari,
    episodes,
    flat,
    h100,
    launch,
    long,
    machine,
    off_device,
    sampling,
    sft,
    tools,
    tpu,
    train,
    trl,
    tunix,
)
from benchmarks.environments import ENVIRONMENTS, ROOT, Failed
from benchmarks.fleet import sync
from benchmarks.harness import Bench
from benchmarks.table import Line, markdown

ROWS: dict[str, Callable[[Bench], Iterable[Line]]] = {
    "machine": machine.row,
    "trl": trl.row,
    "sft": sft.row,
    "tunix": tunix.row,
    "tunix-memory": tunix.memory_row,
    "sampling": sampling.row,
    "long": long.row,
    "episodes": episodes.row,
    "tools": tools.row,
    "train": train.row,
    "padding": off_device.padding_row,
    "launch": launch.row,
    "host": off_device.host_row,
    "sync": sync.row,
    "flat": flat.row,
    "atari": atari.row,
    "tpu": tpu.row,
    "h100": h100.row,
    "h100-grpo": h100.grpo_row,
}
DTYPES = ["float32", "bfloat16"]


def main() -> int:
    options, lines, status = _parse(), list[Line](), 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no stopped side is left behind
    with tempfile.TemporaryDirectory(prefix="jaxrl-benchmarks-") as scratch:
        bench = Bench(options, Path(scratch))
        for name in options.rows:
            try:
                for line in ROWS[name](bench):
                    lines.append(line)
                    print("  " + "; ".join(filter(None, line[:4])), file=sys.stderr, flush=True)
            except Failed as error:
                print(f"Error: {error}", file=sys.stderr)
                lines.append(Line(name, f"failed: {str(error).splitlines()[0]}"))
                status = 1
            if options.json:  # after each row, so that an interrupted run keeps what it has
                table = [line._asdict() for line in lines]
                record = {"command": sys.argv[1:], "cpu": str(bench.cpu), "table": table, "results": bench.results}
                options.json.write_text(json.dumps(record, indent=1) + "\n")
    print(markdown(lines, bench.cpu, smoke=options.smoke))
    return status


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="docs/performance.md describes the rows.",
        allow_abbrev=False,
    )
    add, gsm8k = parser.add_argument, ROOT.parent / "shared/data/gsm8k/train.jsonl"
    add("rows", nargs="*", metavar="ROW", help=f"default: {' '.join(ROWS)}")
    add("--only", choices=["jaxrl"], help="run no peer")
    add("--steps", type=int, metavar="N", help="timed steps, after one that is not; default: 3")
    add("--launches", type=int, default=1, metavar="N", help="repeats of each launch; default: 1")
    add("--dtype", choices=DTYPES, help="for trl, sft and train; default: both, but no emulated step of TRL")
    add("--smoke", action="store_true", help="toy sizes, to try the code: the figures mean nothing")
    add("--json", type=Path, metavar="FILE", help="keep the table and the raw results")
    add("--gsm8k", type=Path, default=gsm8k, metavar="FILE", help="GSM8K's train.jsonl; default: in ../shared/data")
    add("--maxtext", action="store_true", help="run MaxText, for 4 minutes a case; default: its recorded figures")
    add("--whole", action="store_true", help="let our TPU compiles go on after placing buffers, for 4 minutes a case")
    add("--python", action="append", default=[], metavar="PATH", help="an interpreter to make environments from")
    add(
        "--environment",
        action="append",
        default=[],
        type=_named_python,
        metavar="NAME=PYTHON",
        help=f"use this Python as it is, and install nothing, for one of: {', '.join(ENVIRONMENTS)}",
    )
    add("--verbose", action="store_true", help="show each process's output")
    overrides = [word for word in sys.argv[1:] if word.startswith("--config.")]
    options = parser.parse_intermixed_args([word for word in sys.argv[1:] if word not in overrides])
    options.overrides, options.rows = overrides, list(dict.fromkeys(options.rows or ROWS))
    options.dtypes = [options.dtype] if options.dtype else DTYPES
    if options.steps is None:
        options.steps = 1 if options.smoke else 3
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. The rows are: {' '.join(ROWS)}")
    if min(options.steps, options.launches) < 1:
        parser.error("--steps and --launches must be at least 1")
    needs_gsm8k = {"trl", "sft", "tunix", "tunix-memory", "sampling", "train"} & set(options.rows)
    if needs_gsm8k and not options.smoke and not options.gsm8k.is_file():
        parser.error(f"there is no file {options.gsm8k}. Give --gsm8k the train.jsonl of openai/grade-school-math")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def _named_python(text: str) -> tuple[str, str]:
    name, _, python = text.partition("=")
    if name not in ENVIRONMENTS or not (found := shutil.which(python)):
        raise argparse.ArgumentTypeError(f"needs one of {', '.join(ENVIRONMENTS)}, then `=` and a program")
    return name, str(Path(found).absolute())


if __name__ == "__main__":
    sys.exit(main())
