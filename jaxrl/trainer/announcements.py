"""What a run prints as it starts: its model, its devices, a prompt, and warnings about its settings."""

import logging
import math
from collections.abc import Iterable, Iterator

import jax

from jaxrl.checks import config_warnings
from jaxrl.config import Config, ModelConfig
from jaxrl.kernels import grouped
from jaxrl.models.transformer import Transformer
from jaxrl.rollout.episodes import episode_kind
from jaxrl.trainer.tasks import Task

log = logging.getLogger("jaxrl")


def announce_model(config: ModelConfig, model: Transformer) -> None:
    layout = model.layout
    kernels = f"attention: {model.family.attention_kernel}"
    if model.arch.experts:
        kernels += f"; experts: {grouped.KERNEL_NAMES[layout.platform]}"
    log.info("Model: %s (%s, %s). Kernels: %s.", config.path, model.arch.family, config.dtype, kernels)
    mesh = ", ".join(f"{axis} {size}" for axis, size in layout.mesh.shape.items())
    log.info("Devices: %d x %s on %d host(s). Mesh: %s.", layout.mesh.size, layout.platform, jax.process_count(), mesh)
    sizes = {name: math.prod(weight.shape) for name, weight in model.weights.items()}
    trained = sum(size for name, size in sizes.items() if model.is_trained(name))
    log.info("Parameters: %s", f"{sum(sizes.values()):,}, of which {trained:,} are trained.")


def announce_prompts(config: Config, tasks: Iterable[Task]) -> None:
    """Shows a rendered prompt of each task, and warns of settings that have no effect or do not suit it."""
    for task in tasks:
        entry = task.harness.entry
        example = task.chat.tokenizer.decode(task.problems[0].tokens.tolist())
        log.info("A prompt%s, as the model sees it:\n%s", f" of {entry}" if entry else "", example)
        for warning in _prompt_warnings(task.harness.config, example):
            log.warning(f"{entry}: {warning}" if entry else warning)
    for warning in config_warnings(config):
        log.warning(warning)


def _prompt_warnings(config: Config, example: str) -> Iterator[str]:
    if config.reward.name == "dapo_math" and "answer:" not in example.lower():
        yield "dapo_math needs an `Answer:` line, but this prompt asks for none. Set data.prompt_template."
    yield from episode_kind(config).prompt_warnings(example)
