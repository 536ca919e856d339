"""Works out the few fixed shapes that a run compiles, from its settings and its longest prompt."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.kernels.gpu_libraries import uses_fused_kernels
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.packing import PackingSpec, short_tokens, token_alignment
from jaxrl.learner.settings import needs_every_response
from jaxrl.models.architecture import Architecture
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.models.parts.weight import Lora
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.mesh import build_mesh
from jaxrl.parallel.sharding import Layout, round_up
from jaxrl.rollout.episodes import episode_kinds
from jaxrl.rollout.limits import limits
from jaxrl.rollout.types import Limits

# Below these, a device's matmuls are too small to be efficient.
_LEAST_TOKENS = {"cpu": 256, "gpu": 4096, "tpu": 4096}
_ENOUGH_CPU_TOKENS = 1280  # Beyond this, the last micro-batch's padding costs more than long rows save.
_LEAST_SHORT_TOKENS = 384


def build_model(config: Config, arch: Architecture, devices: Sequence[jax.Device] | None = None) -> Transformer:
    """Builds the policy on a mesh of `devices`, or of all that there are."""
    devices = devices or jax.devices()
    if not arch.experts and config.algorithm.routing_replay:
        raise UserError("algorithm.routing_replay needs a mixture of experts, and this model is dense.")
    # One mesh has to divide the critic and the teacher too.
    dimensions = dict(arch.dimensions())
    for role, other in _other_architectures(config).items():
        dimensions |= {f"{role}'s {name}": size for name, size in other.dimensions().items()}
    mesh = build_mesh(config.mesh, dimensions, devices)
    platform = devices[0].platform
    is_fused = uses_fused_kernels(platform, config.model.gpu_kernels)
    layout = Layout(mesh, jnp.dtype(config.model.dtype), platform, fused_on_gpu=is_fused)
    return Transformer(arch, layout, Lora.of(config.model), config.memory.remat)


def packing_spec(config: Config, model: Transformer, longest_prompt: int) -> PackingSpec:
    """Chooses the shape of a packed batch. Refuses a token budget that cannot hold the longest sequence."""
    layout = model.layout
    arch = model.arch
    rollout = config.rollout
    bounds = limits(config, longest_prompt)
    longest = bounds.sequence
    needed = _row_length(longest - 1, layout) // layout.context
    budget = config.memory.tokens_per_device or max(needed, _efficient_tokens(config, longest_prompt, longest, layout))
    if budget < needed:
        what = f"prompt and rollout.max_new_tokens ({longest} tokens together)"
        if config.sft.enabled:
            what = f"conversation that sft.max_tokens lets in ({longest} tokens)"
        raise UserError(
            f"memory.tokens_per_device ({budget}) cannot hold the longest {what}. "
            f"Raise it to {needed}, or raise mesh.context."
        )
    if budget % (alignment := token_alignment(layout.context)):
        raise UserError(f"memory.tokens_per_device ({budget}) must be a multiple of {alignment}.")
    models = [model, *filter(None, AuxiliaryModels.of(model, config))]
    order, *others = (each.row_order(budget * layout.context) for each in models)
    if not all(np.array_equal(order, other) for other in others):
        raise UserError("The critic or the teacher splits a row in another way than the policy. Set mesh.context=1.")
    responses = -(-rollout.prompts_per_step // config.algorithm.mini_batches) * rollout.samples_per_prompt
    return PackingSpec(
        row_length=budget * layout.context,
        rows=layout.rows,
        order=order if layout.context > 1 else None,
        trajectories=config.sft.batch_size if config.sft.enabled else responses,
        longest_sequence=longest,
        vocab=arch.vocab,
        share_prompts=config.memory.share_prompts and all(each.shares_prompts for each in models),
        skip_zero_advantage=not needs_every_response(config),
        replay=replayed_routes(config, arch),
        sequences=bounds.sequences,
        regroup=config.algorithm.regroup,
        turn_rewards=config.critic.enabled,
        context=layout.context,
        short_order=_short_order(config, model, budget),
    )


def replayed_routes(config: Config, arch: Architecture) -> tuple[int, int, int] | None:
    """The layers, the top-k and the number of experts, if the run replays routes."""
    return (arch.layers, arch.top_k, arch.experts) if config.algorithm.routing_replay else None


def sampling_limits(config: Config, arch: Architecture, longest_prompt: int) -> Limits:
    """The longest sequences of training and evaluation. Refuses prompts that leave an episode no room."""
    for episode in episode_kinds(config, evaluating=True):
        episode.check_prompts(longest_prompt)
    found = limits(config, longest_prompt, evaluating=True)
    if found.sequence > arch.max_positions and config.sft.enabled:
        raise UserError(f"sft.max_tokens ({config.sft.max_tokens}) exceeds the model's {arch.max_positions} positions.")
    if found.sequence > arch.max_positions:
        raise UserError(
            f"The longest prompt and max_new_tokens ({found.sequence} tokens together) exceed the model's "
            f"{arch.max_positions} positions. Lower max_new_tokens or data.max_prompt_tokens. (docs/models.md says "
            "how the rotary table limits them.)"
        )
    for role, other in _other_architectures(config).items():
        if (trained := limits(config, longest_prompt).sequence) > other.max_positions:
            raise UserError(
                f"The run's sequences reach {trained} tokens, past the {role}'s {other.max_positions} positions."
            )
    return found


def _other_architectures(config: Config) -> dict[str, Architecture]:
    """Those of the critic and the teacher, where they have a path of their own."""
    paths = {"critic": config.critic.enabled and config.critic.path, "teacher": config.distill.teacher}
    return {role: architecture_of(path) for role, path in paths.items() if path}


def _efficient_tokens(config: Config, longest_prompt: int, longest: int, layout: Layout) -> int:
    """A device's tokens in a micro-batch, unless a sequence needs more."""
    least = _LEAST_TOKENS[layout.platform]
    if layout.platform != "cpu" or config.sft.enabled:
        return least
    # Rows are short here. One that holds less than two groups would split most of them, and repeat their prompts.
    group = longest_prompt + config.rollout.samples_per_prompt * (longest - longest_prompt)
    groups = min(2, config.rollout.prompts_per_step / config.algorithm.mini_batches / layout.rows)
    tokens = min(max(least, int(groups * group) // layout.context), _ENOUGH_CPU_TOKENS)
    return round_up(tokens, token_alignment(layout.context))


def _short_order(config: Config, model: Transformer, tokens_per_device: int) -> np.ndarray | None:
    """The order of a short row, if the run has those. They compile each pass twice, which small rows do not repay."""
    context = model.layout.context
    short = short_tokens(tokens_per_device, context)
    if not config.memory.short_last_micro_batch or short < _LEAST_SHORT_TOKENS:
        return None
    return model.row_order(short * context)


def _row_length(tokens: int, layout: Layout) -> int:
    return round_up(tokens, token_alignment(layout.context) * layout.context)
