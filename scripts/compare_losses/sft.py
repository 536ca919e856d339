"""Compares a step of supervised fine-tuning with one of TRL's `SFTTrainer`: the loss, and every weight's gradient.

python scripts/compare_losses/sft.py --trl-python TRL_ENV/bin/python

Both train SmolLM2-135M-Instruct in float32 on the same conversations. jaxrl gets the model's own chat template, which
has no generation marks. A gradient's error is relative to the largest entry of TRL's.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import jaxrl
from jaxrl.flags import load_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-4
CONVERSATIONS = [
    ["What is 27 - 4?", "23.", "And twice that?", "Twice 23 is 46.", "Thanks!", "You are welcome."],
    ["Say: good morning", "good morning", "good morning", "good morning"],
    ["Name a city.", "Zürich, on its lake.\nIt is the largest in Switzerland."],
    ["Write a loop.", "```python\nfor i in range(3):\n    print(i)\n```", "In C?", "for (int i = 0; i < 3; i++) {}"],
]


def rows() -> Iterator[dict[str, object]]:
    for number, texts in enumerate(CONVERSATIONS):
        system = [{"role": "system", "content": "Be brief."}] if number % 2 else []
        turns = [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(texts)]
        yield {"messages": system + turns}


def ours(data: Path, run_dir: Path) -> tuple[float, dict[str, np.ndarray]]:
    """With `b1` at 0 and no clipping, Adam's mean after one step is the gradient."""
    settings = {"run_dir": run_dir, "model.path": MODEL, "data.train": data, "data.eval": ""}
    settings |= {"optimizer.b1": 0, "optimizer.clip_norm": "none"}
    lines = jaxrl.train(load_config("sft", [f"--config.{key}={value}" for key, value in settings.items()]))
    with ocp.PyTreeCheckpointer() as reader:
        folder = run_dir / "checkpoints/1/adam"
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), reader.metadata(folder).item_metadata.tree)
        stacked = reader.restore(folder, restore_args=as_numpy)["mu"]
    gradients = {}
    for name, array in stacked.items():
        if name.startswith("layers."):
            gradients |= {f"model.layers.{i}{name.removeprefix('layers')}": layer for i, layer in enumerate(array)}
        else:
            gradients[f"model.{name}"] = array
    return lines[-1]["loss"], gradients


def theirs(python: str, data: Path, results: Path) -> dict[str, np.ndarray]:
    side = Path(__file__).with_name("trl_sft_side.py")
    done = subprocess.run([python, side, MODEL, data, results], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{side.name} failed:\n{done.stderr}")
    return dict(np.load(results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trl-python", required=True, help="a Python with trl 1.20")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "chats.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows()))
        wanted = theirs(arguments.trl_python, data, Path(folder, "trl.npz"))
        loss, gradients = ours(data, Path(folder, "run"))
    version = wanted.pop("version")
    wanted_loss = float(wanted.pop("loss"))
    if gradients.keys() != wanted.keys():
        raise SystemExit(f"Only one side has: {', '.join(sorted(gradients.keys() ^ wanted.keys()))}.")
    errors = {name: np.abs(gradients[name] - wanted[name]).max() / np.abs(wanted[name]).max() for name in wanted}
    worst = max(errors, key=errors.__getitem__)
    print(f"Loss: {loss:.7f}, and {wanted_loss:.7f} in {version}.")
    print(f"Largest error of {len(errors)} gradients: {errors[worst]:.1e}, in {worst}.")
    if not np.max([abs(loss - wanted_loss), *errors.values()]) <= TOLERANCE:
        raise SystemExit(f"That is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
