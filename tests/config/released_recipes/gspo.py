"""GSPO (arXiv 2507.18071): GRPO with one importance ratio for each response.

    python -m jaxrl.main --config=configs/gspo.py

takes SmolLM2-135M-Instruct from 16% to 52% on held-out arithmetic, on a CPU.

    configs/gspo.py:qwen3-30b-a3b    a TPU v5p-64

has the paper's clip range and mini-batches, and takes what the paper leaves out from dapo.py:qwen3-30b-a3b. It has
not run on that hardware; docs/recipes.md says where it departs.
"""

from jaxrl.config import AlgorithmConfig, Config
from jaxrl.flags import load_config
from jaxrl.presets import choose, on_laptop


def get_config(preset: str = "") -> Config:
    return choose("gspo", preset, {"": laptop, "qwen3-30b-a3b": qwen3_30b_a3b})


def gspo(mini_batches: int) -> AlgorithmConfig:
    """A response's ratio is a geometric mean over its tokens, so it moves far less than a token's."""
    return AlgorithmConfig(
        objective="gspo", clip_low=3e-4, clip_high=4e-4, reduction="trajectory_mean", mini_batches=mini_batches
    )


def laptop() -> Config:
    """With one update for each batch the ratio would always be 1, and this would be GRPO."""
    return on_laptop(gspo(mini_batches=2))


def qwen3_30b_a3b() -> Config:
    """With no routing replay, which the paper shows that GSPO does not need."""
    config = load_config("dapo:qwen3-30b-a3b")
    config.algorithm = gspo(mini_batches=4)
    config.algorithm.regroup = True
    return config
