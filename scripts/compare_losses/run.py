"""Compares jaxrl's losses, gradients and advantages with TRL's and verl's, in float32, on the same arrays.

python scripts/compare_losses/run.py --trl-python TRL_ENV/bin/python --verl-python VERL_ENV/bin/python

Each peer runs its own code in its own environment. An error is relative to the largest entry of the peer's result.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from jaxrl_side import METHODS, evaluate

HERE = Path(__file__).resolve().parent
TOLERANCE = 1e-5
GROUPS = 4
SAMPLES = 4
LENGTH = 48
VOCAB = 11


def make_arrays(seed: int) -> dict[str, np.ndarray]:
    """Inputs far enough off policy to reach every clip and clamp, with unequal lengths and tool output."""
    rng = np.random.default_rng(seed)
    shape = (GROUPS * SAMPLES, LENGTH)
    logits = rng.normal(0, 2, (*shape, VOCAB))
    targets = rng.integers(VOCAB, size=shape)
    logprobs = np.take_along_axis(logits, targets[..., None], -1)[..., 0] - np.log(np.exp(logits).sum(-1))
    mask = np.arange(LENGTH) < rng.integers(1, LENGTH + 1, (len(logits), 1))
    mask[::3, 5:9] = False
    old = logprobs + rng.normal(0, 0.7, shape) + rng.normal(0, 0.2, (len(logits), 1))
    old_values = rng.normal(size=shape)
    noise = rng.normal(size=shape) * rng.uniform(0.05, 0.7, (len(logits), 1))
    noise[:, 0] = 0  # so that no mask takes a whole response, which the peers count in different ways
    floats = {
        "logits": logits,
        "teacher_logits": rng.normal(0, 2, logits.shape),
        "old": old,
        "sampler": old + noise,
        "reference": logprobs + rng.normal(0, 1.5, shape),
        "advantages": rng.normal(size=len(logits)),
        "rewards": rng.normal(size=(GROUPS, SAMPLES)),
        "old_values": old_values,
        "values": old_values + rng.normal(0, 0.6, shape),
        "returns": rng.normal(size=shape),
        "kls": rng.uniform(0.5, 1.5, 12),
    }
    return {name: array.astype(np.float32) for name, array in floats.items()} | {"targets": targets, "mask": mask}


def run_peer(python: str, side: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        given = Path(folder, "arrays.npz")
        answered = Path(folder, "results.npz")
        np.savez(given, **arrays)
        result = subprocess.run([python, HERE / side, given, answered], capture_output=True, text=True)
        if result.returncode:
            raise SystemExit(f"{side} failed:\n{result.stderr}")
        return dict(np.load(answered))


def errors(name: str, arrays: dict[str, np.ndarray], peer: dict[str, np.ndarray]) -> list[float]:
    """The relative error of the value, then of the gradient. Empty where the peer has no such method."""
    theirs = [peer[key].ravel() for key in (f"value:{name}", f"gradient:{name}") if key in peer]
    ours = evaluate(name, arrays, gradient=len(theirs) > 1) if theirs else []
    return [float(np.abs(np.ravel(a) - b).max() / np.abs(b).max()) for a, b in zip(ours, theirs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trl-python", help="a Python with trl 1.20")
    parser.add_argument("--verl-python", help="a Python with verl 0.9")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sides = {"trl_side.py": arguments.trl_python, "verl_side.py": arguments.verl_python}
    if not any(sides.values()):
        parser.error("give --trl-python, --verl-python or both")
    arrays = make_arrays(arguments.seed)
    peers = [run_peer(python, side, arrays) for side, python in sides.items() if python]
    if unknown := {key.partition(":")[2] for peer in peers for key in peer} - {"", *METHODS}:
        raise SystemExit(f"jaxrl_side.py lacks: {', '.join(sorted(unknown))}.")

    print("| Method |", " | ".join(f"{peer['version']}: value, gradient" for peer in peers), "|")
    print("|---" * (1 + len(peers)) + "|")
    found: list[float] = []
    for name in METHODS:
        row = [errors(name, arrays, peer) for peer in peers]
        if any(row):
            print(f"| {name} |", " | ".join(", ".join(f"{error:.0e}" for error in cell) for cell in row), "|")
            found += [error for cell in row for error in cell]
    print(f"\nLargest of {len(found)} errors: {np.max(found):.1e}.")
    if not np.max(found) <= TOLERANCE:
        raise SystemExit(f"That is above {TOLERANCE}.")


if __name__ == "__main__":
    main()
