"""What the recipes in `configs/` share. A recipe can also start from another, with `jaxrl.flags.load_config`."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from jaxrl.config.appo import AppoConfig
from jaxrl.config.language import AlgorithmConfig, CheckpointConfig, Config, MemoryConfig, OptimizerConfig
from jaxrl.errors import UserError

ConfigT = TypeVar("ConfigT", Config, AppoConfig)

BOXED_PROMPT_TEMPLATE = "{prompt}\n\nReason step by step, then give the final answer in \\boxed{}."


def choose(recipe: str, preset: str, presets: Mapping[str, Callable[[], ConfigT]]) -> ConfigT:
    """Builds the named preset of a recipe, with a `run_dir` of its own. The default preset has the empty name."""
    if preset not in presets:
        names = ", ".join(filter(None, presets)) or "none"
        raise UserError(f"The {recipe} config has no preset {preset!r}. It has: {names}.")
    config = presets[preset]()
    config.run_dir = f"runs/{recipe}-{preset}" if preset else f"runs/{recipe}"
    return config


def on_laptop(algorithm: AlgorithmConfig) -> Config:
    """A config that trains SmolLM2-135M-Instruct on the built-in arithmetic task, in minutes on a CPU."""
    return Config(
        steps=16,
        algorithm=algorithm,
        optimizer=OptimizerConfig(learning_rate=2e-5, schedule="linear", final_fraction=0.2),
        memory=MemoryConfig(remat="none"),
        checkpoint=CheckpointConfig(every=8),
    )
