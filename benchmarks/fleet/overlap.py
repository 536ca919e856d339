"""Steps at staleness 0 and 2, with a real server on one core and the trainer on another.

python benchmarks/fleet/overlap.py [--epochs 2]

Choose `--epochs` so that, at staleness 0, `train` is about as long as `trainer_idle`, which is the sampling.
The server takes one batch at a time in both modes, so that running ahead does not also give it larger batches.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

CORES = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, CORES[:1])  # before JAX sizes its thread pool

from common import random_model, server  # noqa: E402

from jaxrl.api import train  # noqa: E402
from jaxrl.flags import load_config  # noqa: E402


def reward(response: Any) -> float:
    return sum(response.tokens) % 101 / 101


def run(folder: Path, url: str, steps: int, staleness: int, epochs: int) -> dict[str, float]:
    """Means over the steady steps: not the first, which compile and fill the pipeline, nor those that drain it."""
    config = load_config("dapo")
    config.run_dir, config.steps, config.model.path = tempfile.mkdtemp(dir=folder), steps, str(folder / "model")
    config.data.eval, config.reward.name, config.checkpoint.every = "", f"{__file__}:reward", 0
    config.rollout.engine, config.rollout.urls, config.rollout.max_staleness = "sglang", (url,), staleness
    config.rollout.max_new_tokens, config.sglang.concurrency = 24, 32
    config.algorithm.dynamic_sampling, config.algorithm.epochs = False, epochs
    train(config)
    lines = [json.loads(line) for line in (Path(config.run_dir) / "metrics.jsonl").read_text().splitlines()]
    steady = lines[3 + 3 * staleness // 2 : steps + 1 - staleness]
    keys = ("step", "train", "trainer_idle", "sampler_idle", "sync")
    return {key: fmean(line[f"time/{key}"] or 0 for line in steady) for key in keys} | {"steps": len(steady)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    epochs = parser.parse_args().epochs
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shape = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2, "num_key_value_heads": 1}
        model = random_model(folder / "model", num_hidden_layers=8, **shape)
        with server(model, folder / "server.log", cores={CORES[1]}) as url:
            results = {0: run(folder, url, 6, 0, epochs), 2: run(folder, url, 13, 2, epochs)}
    for staleness, result in results.items():
        print(
            f"staleness {staleness}, {epochs} epochs:", ", ".join(f"{key} {value:.2f}" for key, value in result.items())
        )
    print(f"speed-up: {results[0]['step'] / results[2]['step']:.2f}")
