"""One GPU at Qwen2.5-1.5B's shapes: `gpu/speed.py` against transformers and the card's limits, and GRPO against TRL."""

import shutil
import subprocess
from collections.abc import Iterator
from statistics import fmean

from benchmarks import grpo, machine
from benchmarks.harness import Bench
from benchmarks.table import Line, ratio, spread

MFU, SPEED, BANDWIDTH, GRPO_SPEED = 0.5, 1.3, 0.7, 3
_NO_GPU = Line("", "needs a GPU", hardware="H100")
TRAIN = _NO_GPU._replace(work="GPU train step, Qwen2.5-1.5B, packed 8k, bfloat16", target=f"{MFU:.0%} MFU")
BASELINE = _NO_GPU._replace(work="GPU train step, against transformers", target=f"{SPEED}x")
DECODE = _NO_GPU._replace(
    work="GPU decoding of 256 sequences, prefill included",
    target=f"{BANDWIDTH:.0%} of the memory's bandwidth",
)
GRPO = _NO_GPU._replace(work="GPU GRPO step, Qwen2.5-1.5B, 32 x 8 responses of 512", target=f"{GRPO_SPEED}x TRL")
_ON_GPU = {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.92"}


def row(bench: Bench) -> Iterator[Line]:
    if not bench.smoke and not _gpu_name():
        yield from (TRAIN, BASELINE, DECODE)
        return
    on_gpu = {} if bench.smoke else _ON_GPU
    ours = bench.call("jaxrl: GPU", "gpu.speed", {"tiny": bench.smoke, "repeats": bench.steps}, variables=on_gpu)
    train, decode, peak = ours["train"], ours["decode"], ours["peak_tflops"]
    speed = spread([train["tokens"] / seconds for seconds in train["seconds"]], ",.0f", " tokens/s")
    line = TRAIN._replace(ours=speed, against="an unknown peak speed", hardware=ours["device"])
    if peak:
        shares, against = [train["flops"] / s / peak / 1e12 for s in train["seconds"]], f"{peak:.0f} TFLOP/s"
        line = line._replace(against=against, ratio=spread(shares, ".1%"), met=fmean(shares) >= MFU)
    yield line

    limit = max(bench.call("this GPU", machine.__name__, {"smoke": bench.smoke}, variables=on_gpu)["bandwidth"])
    shares = [decode["bytes"] / seconds / limit / 1e9 for seconds in decode["seconds"]]
    yield DECODE._replace(
        ours=spread([decode["tokens"] / seconds for seconds in decode["seconds"]], ",.0f", " tokens/s"),
        against=f"measured: {limit:,.0f} GB/s",
        ratio=spread(shares, ".1%"),
        met=fmean(shares) >= BANDWIDTH,
        hardware=ours["device"],
    )

    line = BASELINE._replace(ours=speed, hardware=ours["device"])
    if bench.peers:
        arguments = train["work"] | {"tiny": bench.smoke, "repeats": bench.steps}
        theirs = bench.call("transformers: GPU", "gpu.baseline", arguments, environment="trl")
        way, seconds = min(theirs["seconds"].items(), key=lambda each: fmean(each[1]))
        times, text = ratio(seconds, train["seconds"])
        against = f"{way}: {spread([train['tokens'] / s for s in seconds], ',.0f', ' tokens/s')}"
        against += "".join(f"; {name} failed" for name in theirs["failures"])
        line = line._replace(against=against, ratio=text, met=times >= SPEED)
    yield line


def grpo_row(bench: Bench) -> Iterator[Line]:
    """Sampling and the update. One card cannot hold both trainers, so they run one after the other."""
    device = "cpu" if bench.smoke else _gpu_name()
    if not device:
        yield GRPO
        return
    prompts, prompt_tokens, new_tokens = (2, 8, 8) if bench.smoke else (32, 256, 512)
    arguments = {"folder": str(bench.folder()), "prompt_tokens": prompt_tokens, "tiny": bench.smoke}
    made = bench.call("a random Qwen2.5", "gpu.random_checkpoint", arguments)
    work = grpo.Work("GPU GRPO", made["model"], made["data"], new_tokens, "bfloat16", prompts, on_gpu=not bench.smoke)
    side = bench.trainer(f"jaxrl: {work.name}", grpo.settings(work), variables={} if bench.smoke else _ON_GPU)
    (ours,) = grpo.take_turns(bench, side)
    line = GRPO._replace(ours=str(ours), hardware=device)
    if bench.peers:
        (theirs,) = grpo.take_turns(bench, grpo.theirs(bench, work, "trl"))
        times, text = ratio(theirs.seconds, ours.seconds)
        line = line._replace(against=f"TRL: {theirs}", ratio=text, met=times >= GRPO_SPEED)
    yield line


def _gpu_name() -> str:
    """That of the first GPU. Empty if there is none."""
    if not shutil.which("nvidia-smi"):
        return ""
    done = subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True)
    return "" if done.returncode else done.stdout.partition("\n")[0]
