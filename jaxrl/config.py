"""Every setting of a run. `docs/config.md` is generated from these classes."""

import dataclasses
import math
import typing
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxrl.errors import UserError


def setting(
    default: Any, doc: str, *, low: float | None = None, above: float | None = None, high: float | None = None
) -> Any:
    """A documented field. `low` and `high` are inclusive bounds; `above` is an exclusive one."""
    metadata = {"doc": doc, "low": low, "above": above, "high": high}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(slots=True)
class ModelConfig:
    path: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub name or folder of a Hugging Face checkpoint.")
    dtype: Literal["float32", "bfloat16"] = setting("float32", "Compute type. Trained weights are always float32.")
    init_from: str = setting("", "Start from another run's weights: its folder, or `FOLDER/checkpoints/STEP`.")
    lora_rank: int = setting(0, "Train low-rank adapters of this rank and freeze the rest; 0 trains everything.", low=0)
    lora_alpha: float = setting(32.0, "Adapters are scaled by `lora_alpha / lora_rank`.", above=0)


@dataclass(slots=True)
class DataConfig:
    train: str = setting("arithmetic", "A file, a hub data set, or the built-in task `arithmetic`.")
    eval: str = setting("arithmetic", "The same, for evaluation. Empty turns evaluation off.")
    prompt_key: str = setting("", "Column with the prompt, where the usual names do not settle it.")
    answer_key: str = setting("", "Column with the label; dots reach into nested columns.")
    system_prompt: str = setting("", "System message for prompts that have none.")
    prompt_template: str = setting("{prompt}", "Wraps the question, or the last user message of a message list.")
    chat: bool = setting(True, "Apply the tokenizer's chat template. Off sends the templated text as it is.")
    chat_template: str = setting("", "A Jinja file that replaces the tokenizer's chat template.")
    template_args: dict[str, Any] = setting({}, 'Chat template arguments, such as `{"enable_thinking": false}`.')
    prefill: str = setting("", "Text that starts every response, such as `<think>`. It counts as prompt.")
    max_prompt_tokens: int = setting(1024, "Longer prompts are dropped and counted.", low=1)
    shuffle: bool = setting(True, "Draw problems in a new random order each epoch.")


@dataclass(slots=True)
class RewardConfig:
    name: str = setting("math", "`math`, `dapo_math`, or `file.py:function`.")
    args: dict[str, Any] = setting({}, "Keyword arguments for the function.")
    concurrency: int = setting(32, "Most responses being scored at once.", low=1)
    timeout: float = setting(30.0, "Seconds allowed for one attempt.", above=0)
    retries: int = setting(1, "Further attempts after an error or a time-out. Then the group is dropped.", low=0)


@dataclass(slots=True)
class RolloutConfig:
    engine: Literal["embedded"] = setting("embedded", "The sampler.")
    prompts_per_step: int = setting(4, "Groups in one step's batch.", low=1)
    samples_per_prompt: int = setting(8, "Responses in a group.", low=2)
    max_new_tokens: int = setting(16, "Longest response.", low=1)
    temperature: float = setting(1.0, "Sampling temperature; the trainer's log-probabilities use it too.", above=0)
    top_p: float = setting(1.0, "Sample from the likeliest tokens that hold this much probability.", above=0, high=1)
    top_k: int = setting(0, "Sample from this many likeliest tokens; 0 for all.", low=0)
    stop_tokens: tuple[str, ...] = setting((), "Tokens, as text or ids, that end a response besides the model's own.")
    slots: int = setting(
        0, "Responses decoded at once over all devices; 0 for a step's worth, up to 64 a device.", low=0
    )
    shard_weights: bool = setting(False, "Keep the sampler's weights sharded as the trainer's are: smaller, slower.")
    max_staleness: int = setting(0, "Age in steps that a response may have. The embedded sampler needs 0.", low=0)


@dataclass(slots=True)
class AlgorithmConfig:
    clip_low: float = setting(0.2, "The ratio is clipped below at 1 - `clip_low`.", low=0, high=1)
    clip_high: float = setting(0.2, "The ratio is clipped above at 1 + `clip_high`.", low=0)
    dual_clip: float | None = setting(None, "Cap on the ratio where the advantage is negative.", above=1)
    reduction: Literal["token_mean", "trajectory_mean"] = setting(
        "token_mean", "Average over all tokens (DAPO), or within each trajectory and then over them (GRPO)."
    )
    kl_coef: float = setting(0.0, "Weight of the KL to the model at `model.path`; 0 loads no reference.", low=0)
    dynamic_sampling: bool = setting(False, "Replace groups that are all correct or all wrong.")
    max_refills: int = setting(4, "Most extra sampling rounds in a step. Then the step trains on what it has.", low=0)
    overlong_buffer: int = setting(0, "The length penalty rises over this many last tokens; 0 for none.", low=0)
    overlong_penalty: float = setting(1.0, "The length penalty at `rollout.max_new_tokens`.", low=0)
    mask_truncated: bool = setting(False, "Leave responses that were cut off out of the loss.")
    mini_batches: int = setting(1, "Optimiser updates in one pass over a step's batch.", low=1)
    epochs: int = setting(1, "Passes over a step's batch.", low=1)
    routing_replay: bool = setting(False, "Train a mixture of experts on the experts that the sampler chose.")


@dataclass(slots=True)
class OptimizerConfig:
    learning_rate: float = setting(1e-6, "Peak learning rate of AdamW.", low=0)
    schedule: Literal["constant", "linear", "cosine"] = setting("constant", "Decay from the warm-up's end to `steps`.")
    warmup_steps: int = setting(0, "Steps, not updates, of linear warm-up.", low=0)
    final_fraction: float = setting(0.0, "Share of the peak rate where a decay ends.", low=0, high=1)
    b1: float = setting(0.9, "Decay of Adam's mean.", low=0, high=0.99999)
    b2: float = setting(0.999, "Decay of Adam's variance.", low=0, high=0.99999)
    eps: float = setting(1e-8, "Adam's epsilon.", above=0)
    weight_decay: float = setting(0.0, "Decoupled weight decay, on matrices only.", low=0)
    clip_norm: float | None = setting(1.0, "Largest global gradient norm.", above=0)


@dataclass(slots=True)
class MeshConfig:
    data: int = setting(-1, "Devices that split the batch and fully shard the weights. -1 takes what is left.", low=-1)
    tensor: int = setting(1, "Devices that split heads, MLP width and vocabulary.", low=-1)
    expert: int = setting(1, "Devices that split the experts, and otherwise act as `data`.", low=-1)
    context: int = setting(1, "Devices that split each packed row.", low=-1)
    replica: int = setting(0, "Whole copies of the weights; 0 for one on each TPU slice.", low=-1)


@dataclass(slots=True)
class MemoryConfig:
    tokens_per_device: int = setting(
        0, "Token budget of a micro-batch; 0 for the least that holds any sequence.", low=0
    )
    remat: Literal["full", "attention", "offload", "none"] = setting(
        "full", "What a layer keeps for the backward pass; see [scaling](scaling.md#memory)."
    )
    share_prompts: bool = setting(True, "Compute a group's prompt once, where the attention kernel can.")
    offload_optimizer: bool = setting(False, "Keep Adam's state in host memory.")
    offload_frozen: bool = setting(False, "Keep the reference model and LoRA's base weights in host memory.")


@dataclass(slots=True)
class EvalConfig:
    every: int = setting(0, "Steps between evaluations; 0 for only before and after training.", low=0)
    samples_per_prompt: int = setting(1, "Responses to each problem.", low=1)
    max_problems: int = setting(0, "Use only the first problems; 0 for all.", low=0)
    max_new_tokens: int | None = setting(None, "Unset follows `rollout`.", low=1)
    temperature: float | None = setting(None, "Unset follows `rollout`; 0 is greedy.", low=0)
    top_p: float | None = setting(None, "Unset follows `rollout`.", above=0, high=1)
    top_k: int | None = setting(None, "Unset follows `rollout`.", low=0)
    reward: str = setting("", "Another reward for evaluation; empty follows `reward.name` and `reward.args`.")
    reward_args: dict[str, Any] = setting({}, "Keyword arguments for `eval.reward`.")


@dataclass(slots=True)
class CheckpointConfig:
    every: int = setting(50, "Steps between checkpoints; 0 for none by steps. The last step is always saved.", low=0)
    every_seconds: float = setting(0.0, "Also save once this long has passed since the last; 0 for never.", low=0)
    keep: int = setting(2, "Latest checkpoints to keep.", low=1)
    keep_every: int = setting(0, "Also save and keep for good every step that is a multiple of this.", low=0)


@dataclass(slots=True)
class HostsConfig:
    coordinator: str = setting("", "`host:port` of process 0. TPU pods, Slurm and Open MPI need only `auto`.")
    count: int | None = setting(None, "Number of processes, with an explicit coordinator.", low=1)
    index: int | None = setting(None, "This process's number, with an explicit coordinator.", low=0)
    timeout: float = setting(300.0, "Seconds that a host may be late or silent before the others exit.", low=1)


@dataclass(slots=True)
class WandbConfig:
    project: str = setting("", "Log to this Weights & Biases project; empty for no wandb.")
    entity: str = setting("", "User or team.")
    group: str = setting("", "Run group.")
    tags: tuple[str, ...] = setting((), "Run tags.")
    samples: int = setting(8, "Responses shown in a table, at each step that `samples_every` divides.", low=0)
    samples_every: int = setting(10, "Steps between tables of responses.", low=1)


@dataclass(slots=True)
class Config:
    run_dir: str = setting("runs/default", "Folder of the run, local or `gs://`. Running again resumes it.")
    steps: int = setting(100, "Steps to train. A step samples one batch and trains on it.", low=1)
    seed: int = setting(0, "Seeds the order of problems, sampling and LoRA's adapters.", low=0)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    hosts: HostsConfig = field(default_factory=HostsConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)


def settings(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, Any]]:
    """Yields the dotted key, field and value of every setting."""
    for spec in dataclasses.fields(section):
        value = getattr(section, spec.name)
        if dataclasses.is_dataclass(value):
            yield from settings(value, f"{prefix}{spec.name}.")
        else:
            yield prefix + spec.name, spec, value


def validate(config: Config) -> None:
    """Refuses values of the wrong type or range, and settings that contradict each other."""
    for key, spec, value in settings(config):
        _check_type(key, spec.type, value)
        if isinstance(value, int | float):
            _check_range(key, value, spec.metadata)
    rollout, algorithm, hosts = config.rollout, config.algorithm, config.hosts
    conflicts = [
        (not config.run_dir, "run_dir is empty."),
        (not config.data.train, "data.train is empty: name a file, a hub data set or `arithmetic`."),
        (
            rollout.max_staleness > 0,
            "rollout.max_staleness must be 0: the embedded sampler shares the trainer's devices.",
        ),
        (
            algorithm.overlong_buffer > rollout.max_new_tokens,
            f"algorithm.overlong_buffer ({algorithm.overlong_buffer}) is longer than "
            f"rollout.max_new_tokens ({rollout.max_new_tokens}).",
        ),
        (
            algorithm.mini_batches > rollout.prompts_per_step,
            f"algorithm.mini_batches ({algorithm.mini_batches}) is more than rollout.prompts_per_step "
            f"({rollout.prompts_per_step}); a mini-batch holds whole groups.",
        ),
        (
            hosts.coordinator not in ("", "auto")
            and not (hosts.index is not None and hosts.index < (hosts.count or 0)),
            "An explicit hosts.coordinator needs hosts.count, and hosts.index below it.",
        ),
        (not hosts.coordinator and (hosts.count or 1) > 1, "hosts.count needs hosts.coordinator."),
        (bool(config.eval.reward_args) and not config.eval.reward, "eval.reward_args needs eval.reward."),
    ]
    for conflict, message in conflicts:
        if conflict:
            raise UserError(message)


def _check_type(key: str, kind: Any, value: Any) -> None:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        if value not in options:
            raise UserError(f"{key} must be one of {', '.join(options)}; got {value!r}.")
        return
    allowed = (origin,) if origin in (dict, tuple) else options or (kind,)
    widened = allowed + (int,) * (float in allowed) + (list,) * (tuple in allowed)
    if not isinstance(value, widened):
        raise UserError(f"{key} must be of type {allowed[0].__name__}; got {value!r}.")


def _check_range(key: str, value: float, bounds: Any) -> None:
    if not math.isfinite(value):
        raise UserError(f"{key} must be finite; got {value}.")
    if bounds["low"] is not None and value < bounds["low"]:
        raise UserError(f"{key} must be at least {bounds['low']}; got {value}.")
    if bounds["above"] is not None and value <= bounds["above"]:
        raise UserError(f"{key} must be above {bounds['above']}; got {value}.")
    if bounds["high"] is not None and value > bounds["high"]:
        raise UserError(f"{key} must be at most {bounds['high']}; got {value}.")
