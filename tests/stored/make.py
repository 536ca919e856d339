"""Writes a sample of each stored format: `python -m tests.stored.make tests/stored/format_N`.

Run it when a format's number rises. Never make an old sample again: it stands for the files that users still have.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from jaxrl import cli
from jaxrl.weights.manager import StoreManager
from jaxrl.weights.publisher import Publisher
from tests import tiny, tiny_runs

SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
}
VERSIONS = ("000000-0000000a", "000001-0000000b")
REWARD = "def first_token(response):\n    return response.tokens[0] % 2\n"

# Every path is relative to the sample's folder.
LANGUAGE = {
    "run_dir": "run",
    "steps": 2,
    "model.path": "model",
    "data.train": "train.jsonl",
    "data.eval": "test.jsonl",
    "reward.name": "reward.py:first_token",
    "rollout.prompts_per_step": 2,
    "rollout.samples_per_prompt": 4,
    "rollout.max_new_tokens": 4,
    "optimizer.learning_rate": 0.01,
    "checkpoint.every": 1,
}
ATARI = {
    "run_dir": "atari",
    "steps": 8,
    "env.count": 1,
    "env.frame_stack": 1,
    "env.max_frames": 16,
    "network.width": 1,
    "appo.rollout": 8,
    "appo.batch_size": 8,
    "appo.mini_batches": 1,
    "appo.devices": 1,
    "actors.count": 1,
    "actors.asynchronous": False,
    "eval.games": 0,
}


def command(recipe, settings, **changes):
    settings = settings | {key.replace("__", "."): value for key, value in changes.items()}
    return ["train", f"--config={recipe}", *(f"--config.{key}={value}" for key, value in settings.items())]


def published(shape, step):
    """Exact in bfloat16. Every third value changes from one step to the next."""
    place = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    return (place % 17 - 8 + step * (place % 3 == 0)) / 4


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    tiny.write_model(Path("model"), "qwen3", **SIZES)
    for name, numbers in (("train", range(16)), ("test", (20, 21))):
        rows = [{"question": f"{i}+1", "answer": i + 1} for i in numbers]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("reward.py").write_text(REWARD)
    assert cli.main(command("grpo", LANGUAGE)) == 0
    assert cli.main(command("appo_latency", ATARI)) == 0
    # What the checkpoints hold, in a form that needs neither Orbax nor jaxrl to read.
    np.savez("run.npz", **tiny_runs.arrays(folder / "run", 2))
    sums = {name: np.abs(x).sum(dtype=float) for name, x in tiny_runs.arrays(folder / "atari", 8).items()}
    Path("atari.json").write_text(json.dumps(sums, indent=2) + "\n")

    model = tiny.model(changes=SIZES, dtype="bfloat16")
    publisher = Publisher(model, StoreManager("weights", "").url, 25, 10)
    for step, version in enumerate(VERSIONS):
        publisher.publish({name: published(w.shape, step) for name, w in model.weights.items()}, version).result()
    for marker in Path().rglob("commit_success.txt"):  # Orbax notes the full path, and never reads it
        marker.write_text(marker.read_text().replace(f"{folder}/", ""))
    for lock in Path().glob("*/.lock"):
        lock.unlink()
    shutil.rmtree("__pycache__", ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
