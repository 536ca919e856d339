"""One GRPO step in jaxrl and in TRL's GRPOTrainer, on the same prompts, one after the other, on CPU.

python scripts/trl_benchmark/run.py GSM8K_TRAIN.jsonl --trl-python TRL_ENV/bin/python
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
WORK = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "prompts": 4,
    "samples": 8,
    "new_tokens": 64,
    "learning_rate": 1e-6,
}
# Both sides keep freed memory; either is much slower without.
ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
    "JAX_PLATFORMS": "cpu",
}


def jaxrl_command(work: dict[str, Any], *, share_prompts: bool) -> list[str]:
    settings = {
        "run_dir": work["run_dir"],
        "steps": work["steps"],
        "model.path": work["model"],
        "model.dtype": work["dtype"],
        "data.train": work["data"],
        "data.eval": "",
        "data.shuffle": False,
        "reward.name": f"{HERE / 'reward.py'}:reward",
        "rollout.prompts_per_step": work["prompts"],
        "rollout.samples_per_prompt": work["samples"],
        "rollout.max_new_tokens": work["new_tokens"],
        "algorithm.dynamic_sampling": False,
        "algorithm.overlong_buffer": 0,
        "optimizer.learning_rate": work["learning_rate"],
        "memory.remat": "none",
        "memory.tokens_per_device": 1280,  # about as many as TRL's 8 sequences
        "memory.share_prompts": share_prompts,
    }
    return [sys.executable, "-m", "jaxrl.main", "--config=dapo", *(f"--config.{k}={v}" for k, v in settings.items())]


def measure(name: str, command: list[str], run_dir: Path) -> tuple[float, float]:
    """Mean seconds of the steps after the first, and peak resident GiB."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            raise SystemExit(f"{name} failed:\n{output.read()}")
    lines = [line for line in map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines()) if line["step"] > 1]
    seconds, peak = [line["time/step"] for line in lines], usage.ru_maxrss / 2**20
    tokens = statistics.fmean(line["tokens/sampled"] for line in lines)
    spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
    print(
        f"{name}: {statistics.fmean(seconds):.1f} s a step ({spread}), {tokens:.0f} new tokens, peak {peak:.2f} GiB",
        flush=True,
    )
    return statistics.fmean(seconds), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with `question` and `answer`")
    parser.add_argument("--trl-python", required=True, help="a Python with trl 1.20 and torch")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    arguments = parser.parse_args()
    commands = {
        "jaxrl": lambda work: jaxrl_command(work, share_prompts=True),
        "TRL": lambda work: [arguments.trl_python, str(HERE / "trl_side.py"), json.dumps(work)],
        "jaxrl without shared prompts": lambda work: jaxrl_command(work, share_prompts=False),
    }
    results = {}
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as run_dir:
            work = WORK | {
                "data": str(arguments.data),
                "dtype": arguments.dtype,
                "steps": arguments.steps,
                "run_dir": run_dir,
            }
            results[name] = measure(name, command(work), Path(run_dir))
    trl_seconds, trl_peak = results.pop("TRL")
    for name, (seconds, peak) in results.items():
        print(f"{name}: {trl_seconds / seconds:.2f}x TRL's speed, in {peak / trl_peak:.2f}x its memory")


if __name__ == "__main__":
    main()
