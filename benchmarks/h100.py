"""One GPU at Qwen2.5-1.5B's shapes: `gpu/speed.py` against `gpu/baseline.py` and against the card's limits."""

import shutil
import subprocess
from collections.abc import Iterator
from statistics import fmean

from benchmarks import machine
from benchmarks.harness import Bench
from benchmarks.table import Line, ratio, spread

MFU, SPEED, BANDWIDTH = 0.45, 1.3, 0.7
TRAIN = Line("GPU train step, Qwen2.5-1.5B, packed 8k, bfloat16", "needs a GPU", target=f"{MFU:.0%} MFU")
BASELINE = Line("GPU train step, against transformers", "needs a GPU", target=f"{SPEED}x")
DECODE = Line(
    "GPU decoding of 256 sequences, prefill included",
    "needs a GPU",
    target=f"{BANDWIDTH:.0%} of the memory's bandwidth",
)


def row(bench: Bench) -> Iterator[Line]:
    if not bench.smoke and not _has_gpu():
        yield from (TRAIN, BASELINE, DECODE)
        return
    on_gpu = {} if bench.smoke else {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"}
    ours = bench.call("jaxrl: GPU", "gpu.speed", {"tiny": bench.smoke, "repeats": bench.steps}, variables=on_gpu)
    train, decode, peak = ours["train"], ours["decode"], ours["peak_tflops"]
    speed = spread([train["tokens"] / seconds for seconds in train["seconds"]], ",.0f", " tokens/s")
    line = TRAIN._replace(ours=speed, against=f"{ours['device']}, of unknown peak speed")
    if peak:
        shares, against = [train["flops"] / s / peak / 1e12 for s in train["seconds"]], f"{peak:.0f} TFLOP/s"
        line = line._replace(
            against=f"{ours['device']}: {against}", ratio=spread(shares, ".1%"), met=fmean(shares) >= MFU
        )
    yield line

    limit = max(bench.call("this GPU", machine.__name__, {"smoke": bench.smoke}, variables=on_gpu)["bandwidth"])
    shares = [decode["bytes"] / seconds / limit / 1e9 for seconds in decode["seconds"]]
    yield DECODE._replace(
        ours=spread([decode["tokens"] / seconds for seconds in decode["seconds"]], ",.0f", " tokens/s"),
        against=f"measured: {limit:,.0f} GB/s",
        ratio=spread(shares, ".1%"),
        met=fmean(shares) >= BANDWIDTH,
    )

    line = BASELINE._replace(ours=speed)
    if bench.peers:
        arguments = train["work"] | {"tiny": bench.smoke, "repeats": bench.steps}
        theirs = bench.call("transformers: GPU", "gpu.baseline", arguments, environment="trl")
        way, seconds = min(theirs["seconds"].items(), key=lambda each: fmean(each[1]))
        times, text = ratio(seconds, train["seconds"])
        against = f"{way}: {spread([train['tokens'] / s for s in seconds], ',.0f', ' tokens/s')}"
        against += "".join(f"; {name} failed" for name in theirs["failures"])
        line = line._replace(against=against, ratio=text, met=times >= SPEED)
    yield line


def _has_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) and not subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode
