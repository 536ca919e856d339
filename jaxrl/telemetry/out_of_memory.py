"""Turns running out of memory into advice. See docs/memory.md."""

import re

import jax

from jaxrl.config import Config
from jaxrl.errors import Stopped, UserError

_OUT_OF_MEMORY = re.compile(r"out.of.memory|RESOURCE_EXHAUSTED.*(hbm|allocat|reserve)", re.IGNORECASE)


def explain_out_of_memory(error: BaseException, phase: str, config: Config) -> str | None:
    """Returns a message that names the phase and the settings to change, or None for any other kind of error."""
    if isinstance(error, UserError | Stopped):  # it may quote a server that ran out, and has its own advice
        return None
    cause = next((line.strip() for line in str(error).splitlines() if _OUT_OF_MEMORY.search(line)), None)
    if not cause and not isinstance(error, MemoryError):
        return None
    if cause and re.search(r"\b[vs]mem\b", cause):  # a kernel's scratch space, which depends on no setting
        return None
    changes = [*_remedies(phase, config), "use more devices"]
    if jax.default_backend() == "gpu" and not config.sglang.colocate:
        changes.insert(0, "set XLA_CLIENT_MEM_FRACTION=0.95 in the environment, if JAX has only its usual 75% of a GPU")
    return (
        f"Out of memory in the phase `{phase}` (memory_failure): {cause or str(error) or 'the host has no more':.300}\n"
        + "".join(f"  - {change}\n" for change in changes)
        + "Any of these lowers the peak. `jaxrl plan`, with the same --config flags, finds settings that fit."
    )


def _remedies(phase: str, config: Config) -> list[str]:
    """Lists the changes that would lower the peak of this phase, and that the config has not yet made."""
    memory = config.memory
    rollout = config.rollout
    embedded = rollout.engine == "embedded"
    has_frozen_weights = bool(config.kl.coef or config.distill.teacher or config.model.lora_rank)
    longest = "eval.max_new_tokens" if phase == "validation" else "rollout.max_new_tokens"
    sampling = {
        f"lower rollout.cache_gib (now {rollout.cache_gib or 'automatic'}), the size of the KV cache": embedded,
        f"lower rollout.slots (now {rollout.slots or 'automatic'}), each of which holds logits": embedded,
        "set rollout.shard_weights=true": embedded and not rollout.shard_weights,
        f"lower {longest} or data.max_prompt_tokens": embedded,
        "lower --mem-fraction-static in sglang.args": config.sglang.colocate,
    }
    passes = {
        f"set memory.remat to `full` or `offload` (now `{memory.remat}`)": memory.remat in ("none", "attention"),
        "set memory.remat=offload": memory.remat == "full",
        f"lower memory.tokens_per_device (now {memory.tokens_per_device})": memory.tokens_per_device > 0,
        f"lower sft.max_tokens (now {config.sft.max_tokens})": config.sft.enabled,
        "raise mesh.context, which splits each row": True,
    }
    state = {
        "set memory.offload_optimizer=true": not memory.offload_optimizer,
        "set memory.offload_frozen=true": has_frozen_weights and not memory.offload_frozen,
        "set model.dtype=bfloat16": config.model.dtype != "bfloat16",
        "train adapters, with model.lora_rank": not config.model.lora_rank,
    }
    forward = {change: helps for change, helps in passes.items() if "remat" not in change}
    by_phase = {
        "rollout": sampling,
        "validation": forward if config.sft.enabled else sampling,
        "weight_sync": sampling,
        "actor_update": passes,
        "reference_logprob": forward,
    }
    return [change for change, helps in (by_phase.get(phase, {}) | state).items() if helps]
