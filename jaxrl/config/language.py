"""Every setting of a language model's run. `docs/config.md` is generated from these classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxrl.config.fields import setting
from jaxrl.config.values import DataSource, FunctionSpec, is_rows_in_memory


@dataclass(slots=True)
class ModelConfig:
    path: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A Hugging Face model or a PEFT [adapter](adapters.md): hub name, folder or `gs://` URL.",
    )
    dtype: Literal["float32", "bfloat16"] = setting("float32", "Compute type. Trained weights are always float32.")
    init_from: str = setting("", "Start from another run's weights: its folder, or `FOLDER/checkpoints/STEP`.")
    lora_rank: int = setting(0, "Train low-rank adapters of this rank and freeze the rest; 0 trains everything.", low=0)
    lora_alpha: float = setting(32.0, "Adapters are scaled by `lora_alpha / lora_rank`.", above=0)
    lora_modules: tuple[str, ...] = setting(
        (), "The modules that get an [adapter](adapters.md), such as `q_proj,v_proj`; empty for all projections."
    )
    gpu_kernels: Literal["fused", "xla"] = setting(
        "fused",
        "`xla` uses the slower [plain kernels](gpu.md#kernels) on a GPU, where the fused ones fail.",
        kw_only=True,
    )


@dataclass(slots=True)
class DataConfig:
    train: DataSource = setting(
        "arithmetic", "A file, a hub data set, a [generator](tasks.md#generators), or the built-in `arithmetic`."
    )
    eval: DataSource = setting("arithmetic", "The same, for evaluation. Empty turns evaluation off.")
    prompt_key: str = setting("", "Column with the prompt, where the usual names do not settle it.")
    answer_key: str = setting("", "Column with the label, or with `sft` the response; dots reach into nested columns.")
    system_prompt: str = setting("", "System message for prompts that have none.")
    prompt_template: str = setting("{prompt}", "Wraps the question, or the last user message of a message list.")
    chat: bool = setting(True, "Apply the tokenizer's chat template. Off sends the templated text as it is.")
    chat_template: str = setting("", "A Jinja file that replaces the tokenizer's chat template.")
    template_args: dict[str, object] = setting({}, 'Chat template arguments, such as `{"enable_thinking": false}`.')
    prefill: str = setting("", "Text that starts every response, such as `<think>`. It counts as prompt.")
    max_prompt_tokens: int = setting(1024, "Longer prompts are dropped and counted.", low=1)
    shuffle: bool = setting(True, "Draw problems in a new random order each epoch.")
    replacement: bool = setting(False, "Draw each problem at random from all of them, with no epochs.")


@dataclass(slots=True)
class SFTConfig:
    enabled: bool = setting(False, "[Fine-tune](sft.md) on the responses in `data.train`, and sample nothing.")
    epochs: float | None = setting(None, "Passes over the data, where `steps` is 0. Unset is one.", above=0)
    batch_size: int = setting(32, "Rows of the data in one step, over all devices.", low=1)
    max_tokens: int = setting(4096, "Longer conversations are dropped and counted.", low=2)
    held_out: int | None = setting(
        None, "Rows of `data.train` that stand in for an unset `data.eval`. Unset is 5%, and at most 500.", low=0
    )
    min_reward: float | None = setting(None, "Least reward of a run's saved responses. Unset takes the correct ones.")


@dataclass(slots=True)
class CurriculumConfig:
    enabled: bool = setting(
        False, "Draw less often the problems that are [always solved or failed](tasks.md#curriculum)."
    )
    draw_solved: float = setting(0.1, "The chance that a solved problem is drawn in its turn.", low=0.001, high=1)
    draw_failed: float = setting(0.25, "The same for a failed one, which the policy may yet learn.", low=0.001, high=1)
    margin: float = setting(0.02, "A pass rate this near to 1 or to 0 counts as solved or failed.", low=0, high=0.49)


@dataclass(slots=True)
class RewardConfig:
    name: FunctionSpec = setting(
        "math", "A built-in [reward](rewards.md), such as `think_math` or `dapo_math`, or `file.py:function`."
    )
    args: dict[str, object] = setting({}, "Keyword arguments for the function.")
    concurrency: int = setting(32, "Most responses being scored at once.", low=1)
    timeout: float = setting(30.0, "Seconds allowed for one attempt.", above=0)
    retries: int = setting(1, "Further attempts after an error or a time-out. Then the group is dropped.", low=0)
    workers: int | None = setting(
        None,
        "Most [processes](rewards.md#where-it-runs) that run it; 0 runs yours in the trainer's. "
        "Unset, one for each core, unless it keeps state.",
        low=0,
    )


@dataclass(slots=True)
class RolloutConfig:
    engine: Literal["embedded", "sglang"] = setting(
        "embedded", "Sample on the trainer's devices, or on servers: SGLang's, or those of `jaxrl serve`."
    )
    urls: tuple[str, ...] = setting(
        (), "Running SGLang or `jaxrl serve` servers. With none, and no `urls_file`, SGLang starts here."
    )
    urls_file: str = setting("", "A file, or a pattern of files, that lists servers. It is read again as they change.")
    episode: FunctionSpec = setting(
        "single_turn", "A built-in [episode](episodes.md), such as `delethink` or `calculator`, or `file.py:function`."
    )
    episode_args: dict[str, object] = setting({}, "Keyword arguments for the episode.")
    episode_timeout: float = setting(
        0.0, "Seconds before an unfinished episode's group is dropped; 0 for none.", low=0, kw_only=True
    )
    tool_threads: int = setting(
        256, "Most calls of `asyncio.to_thread` that episodes run at once.", low=1, kw_only=True
    )
    max_sequences: int = setting(1, "Most sequences in a trajectory of your own episode.", low=1)
    prompts_per_step: int = setting(4, "Groups in one step's batch.", low=1)
    samples_per_prompt: int = setting(8, "Responses in a group.", low=1)
    max_new_tokens: int = setting(
        16, "Longest response, tool output included. For Delethink, a chunk's context.", low=1
    )
    temperature: float = setting(1.0, "Sampling temperature; the trainer's log-probabilities use it too.", above=0)
    top_p: float = setting(1.0, "Sample from the likeliest tokens that hold this much probability.", above=0, high=1)
    top_k: int = setting(0, "Sample from this many likeliest tokens; 0 for all.", low=0)
    stop_tokens: tuple[str, ...] = setting((), "Tokens, as text or ids, that end a response besides the model's own.")
    slots: int = setting(0, "Most responses decoded at once over all devices; 0 for as many as help.", low=0)
    cache_gib: float = setting(
        0.0, "The embedded sampler's cache on each device; 0 for what it needs and fits.", low=0, kw_only=True
    )
    shard_weights: bool = setting(False, "Split the sampler's weights over more devices than `mesh` does: smaller.")
    max_staleness: int = setting(0, "Steps that a group's oldest token may lag. Above 0, SGLang samples ahead.", low=0)
    partial: bool = setting(True, "New weights interrupt a response, which carries on under them. Off waits for it.")
    oversample: int = setting(0, "Extra groups in flight on SGLang; those that are not needed are aborted.", low=0)
    save_tokens: bool = setting(False, "Also save token ids in `trajectories/`, to [fine-tune](sft.md) on exactly.")


@dataclass(slots=True)
class SGLangConfig:
    concurrency: int = setting(256, "Most requests in flight on one server.", low=1)
    request_timeout: float = setting(3600.0, "Seconds allowed for one request, or one load of the weights.", above=0)
    retries: int = setting(3, "Further attempts at a request that fails. Then its group is dropped.", low=0)
    silence: float = setting(60.0, "Seconds without an answer to a probe before a server is dropped.", above=0)
    patience: float = setting(1200.0, "Seconds to wait with no working server. Then the run saves and exits.", above=0)
    wait_for: int = setting(1, "Servers that must have joined before the run starts.", low=1)
    probe_tolerance: float | None = setting(
        None,
        "Largest mean log-probability gap between a server and the trainer at the start. By default it follows the "
        "precision; 1 skips the probe.",
        above=0,
        high=1,
        kw_only=True,
    )
    colocate: bool = setting(False, "The servers and the trainer take turns with the same GPUs' memory.")
    replicas: int = setting(1, "Servers to start on this machine.", low=1)
    tensor: int = setting(1, "GPUs of each started server.", low=1)
    expert: int = setting(1, "Of those, how many split the experts.", low=1)
    dummy_load: bool = setting(True, "Start with random weights, since the trainer's come before any request.")
    args: str = setting("", "More arguments for `sglang.launch_server`, quoted as in a shell.")
    restarts: int = setting(3, "Times in a row that a started server may die young before it is given up.", low=0)
    python: str = setting("", "The Python that has SGLang; empty for that of `jaxrl install-sglang`.")


@dataclass(slots=True)
class WeightsConfig:
    store: str = setting("", "Folder, `gs://` or `s3://` URL that the servers read; empty for `run_dir/weights`.")
    full_every: int = setting(25, "In bfloat16, every n-th version is whole and the others are deltas.", low=1)


@dataclass(slots=True)
class DelethinkConfig:
    chunks: int = setting(5, "Most chunks in a trace.", low=1)
    keep_head: int = setting(100, "First tokens of the trace that every later chunk sees.", low=0)
    keep_tail: int = setting(3996, "Latest tokens that the next chunk sees.", low=0)
    budget: Literal["response", "context"] = setting(
        "response", "`rollout.max_new_tokens` bounds carry and chunk, or prompt, carry and chunk."
    )
    reward_sees: Literal["last_chunk", "trace"] = setting("last_chunk", "The last carry and chunk, or all chunks.")


@dataclass(slots=True)
class AlgorithmConfig:
    advantage: Literal["z_score", "mean", "leave_one_out", "gae", "none"] = setting(
        "z_score", "The baseline: GRPO's, Dr.GRPO's, RLOO's or a critic's. `none` ignores the reward."
    )
    std: Literal["sample", "population"] = setting("sample", "`z_score` divides the variance by n - 1, or by n.")
    gamma: float = setting(1.0, "GAE's discount for each token.", low=0, high=1)
    gae_lambda: float = setting(1.0, "GAE's lambda.", low=0, high=1)
    whiten: bool = setting(False, "Standardise advantages over all loss tokens of the step.")
    positive_only: bool = setting(False, "Set negative advantages to 0.")
    objective: FunctionSpec = setting(
        "ppo", "`ppo` (token ratio), `gspo` (sequence ratio), `cispo`, or `file.py:function`."
    )
    objective_args: dict[str, object] = setting({}, "Keyword arguments for the function.")
    clip_low: float = setting(0.2, "The ratio is clipped below at 1 - `clip_low`.", low=0, high=1)
    clip_high: float = setting(0.2, "The ratio is clipped above at 1 + `clip_high`.", low=0)
    dual_clip: float | None = setting(None, "Cap on the ratio where the advantage is negative.", above=1)
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", low=0)
    reduction: Literal["token_mean", "trajectory_mean", "constant"] = setting(
        "token_mean", "Average over all tokens (DAPO), in each trajectory first (GRPO), or by the budget (Dr.GRPO)."
    )
    dynamic_sampling: bool = setting(False, "Replace groups that are all correct or all wrong.")
    max_refills: int = setting(4, "Most extra sampling rounds in a step. Then the step trains on what it has.", low=0)
    overlong_buffer: int = setting(0, "The length penalty rises over this many last tokens; 0 for none.", low=0)
    overlong_penalty: float = setting(1.0, "The length penalty when the whole budget is used.", low=0)
    mask_truncated: bool = setting(False, "Leave responses that were cut off out of the loss.")
    mini_batches: int = setting(1, "Optimiser updates in one pass over a step's batch.", low=1)
    regroup: bool = setting(False, "Swap groups between mini-batches to cut padding. The swaps depend on the mesh.")
    epochs: int = setting(1, "Passes over a step's batch.", low=1)
    routing_replay: bool = setting(False, "Train a mixture of experts on the experts that the sampler chose.")


@dataclass(slots=True)
class ImportanceConfig:
    level: Literal["auto", "none", "token", "sequence", "product"] = setting(
        "auto", "The ratio of a token, or a sequence's geometric mean or product. `auto` is `token` if needed."
    )
    action: Literal["clip", "mask"] = setting("clip", "Clamp a ratio outside the bounds, or drop its tokens.")
    low: float = setting(0.0, "Lower bound, inclusive.", low=0, high=1)
    high: float = setting(2.0, "Upper bound, inclusive.", low=1)
    mask_old_tokens: bool = setting(False, "Train only on the tokens of a trajectory's newest weight version.")


@dataclass(slots=True)
class KLConfig:
    coef: float = setting(0.0, "Weight of the KL to the reference model; 0 loads none.", low=0)
    reference: str = setting(
        "", "A model, or a run or checkpoint as in `model.init_from`; empty for `model.path`.", kw_only=True
    )
    estimator: Literal["k1", "k2", "k3", "exact"] = setting("k3", "From the sampled token, or the whole vocabulary.")
    clamp: float | None = setting(None, "Largest estimate for one token.", above=0)
    placement: Literal["loss", "reward"] = setting("loss", "Add it to the loss, or subtract it from the reward.")
    target: float | None = setting(None, "Adapt `coef` towards this KL for each token.", above=0)
    horizon: int = setting(10000, "Trajectories over which `coef` may change by a fifth.", low=1)


@dataclass(slots=True)
class DistillConfig:
    teacher: str = setting("", "Hub name, folder or `gs://` URL of a model with the same tokenizer; empty for none.")
    coef: float = setting(1.0, "Weight of the reverse KL to the teacher.", above=0)
    estimator: Literal["sampled", "exact"] = setting("sampled", "From the sampled token, or the whole vocabulary.")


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
class CriticConfig:
    enabled: bool = setting(False, "Train a value model.")
    path: str = setting("", "The model that it starts from, with the same tokenizer; empty for `model.path`.")
    value_clip: float | None = setting(0.5, "A value may move this far from the old one before it is clipped.", above=0)
    warmup_steps: int = setting(0, "First steps in which only the critic learns.", low=0)
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(learning_rate=1e-5))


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
        0, "Token budget of a micro-batch; 0 for one that holds any sequence and keeps the device busy.", low=0
    )
    remat: Literal["full", "attention", "offload", "none"] = setting(
        "full", "What a layer keeps for the backward pass; see [scaling](scaling.md#memory)."
    )
    share_prompts: bool = setting(True, "Compute a group's prompt once. DeepSeek-V4 never does.")
    offload_optimizer: bool = setting(False, "Keep Adam's state in host memory.")
    offload_frozen: bool = setting(False, "Keep the reference, the teacher and LoRA's base weights in host memory.")
    short_last_micro_batch: bool = setting(
        True, "Let an update end with a micro-batch about a third as long; see [scaling](scaling.md#padding)."
    )


@dataclass(slots=True)
class EvalConfig:
    every: int = setting(0, "Steps between evaluations; 0 for only before and after training.", low=0)
    samples_per_prompt: int = setting(1, "Responses to each problem.", low=1)
    max_problems: int = setting(0, "Use only the first problems; 0 for all.", low=0)
    max_new_tokens: int | None = setting(None, "Unset follows `rollout`.", low=1)
    temperature: float | None = setting(None, "Unset follows `rollout`; 0 is greedy.", low=0)
    top_p: float | None = setting(None, "Unset follows `rollout`.", above=0, high=1)
    top_k: int | None = setting(None, "Unset follows `rollout`.", low=0)
    reward: FunctionSpec = setting("", "Another reward for evaluation; empty follows `reward.name` and `reward.args`.")
    reward_args: dict[str, object] = setting({}, "Keyword arguments for `eval.reward`.")
    chunks: int | None = setting(None, "Unset follows `delethink`.", low=1)
    sets: dict[str, object] = setting({}, 'More sets by name, such as `{"aime": "aime.jsonl"}`; see [runs](runs.md).')


@dataclass(slots=True)
class EvalSet:
    """An entry of `eval.sets`."""

    source: DataSource = setting("", "As `data.eval`.")
    prompt_key: str = setting("", "As in `data`, for this set alone.")
    answer_key: str = setting("", "As in `data`, for this set alone.")
    samples_per_prompt: int | None = setting(None, "Unset follows `eval`.", low=1)
    max_problems: int | None = setting(None, "Unset follows `eval`.", low=0)
    max_new_tokens: int | None = setting(None, "Unset follows `eval`.", low=1)
    reward: FunctionSpec = setting("", "Empty follows `eval`.")
    reward_args: dict[str, object] = setting({}, "Keyword arguments for the reward.")
    episode: FunctionSpec = setting("", "Empty follows `rollout`.")
    episode_args: dict[str, object] = setting({}, "Keyword arguments for the episode.")
    max_sequences: int | None = setting(None, "Unset follows `rollout`.", low=1)

    @staticmethod
    def of(entry: object) -> "EvalSet":
        """Reads an entry, which is a source or a dict of these fields. Anything else raises TypeError."""
        if isinstance(entry, Mapping):
            return EvalSet(**entry)
        if isinstance(entry, str) or callable(entry) or is_rows_in_memory(entry):
            return EvalSet(entry)
        raise TypeError(f"{type(entry).__name__} is neither a data source nor a dict")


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
class TelemetryConfig:
    memory_period_ms: float = setting(100.0, "Milliseconds between rows of `memory.csv`; 0 for none.", low=0)
    profile_steps: tuple[str, ...] = setting((), "Steps to trace with JAX's profiler, into `run_dir/profiles`.")
    peak_tflops: float | None = setting(None, "A device's peak speed, for MFU; unset knows common chips.", above=0)
    tensorboard: bool = setting(False, "Write metrics and sample responses to `run_dir/tensorboard`.")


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
    """The settings of a run that trains a language model. The defaults are plain GRPO with a token-level loss."""

    run_dir: str = setting("runs/default", "Folder of the run, local or `gs://`. Running again resumes it.")
    steps: int = setting(
        100, "Steps to train, each on one new batch. In [fine-tuning](sft.md), 0 follows `sft.epochs`.", low=0
    )
    seed: int = setting(0, "Seeds the order of problems, sampling and LoRA's adapters.", low=0)
    tasks: dict[str, Any] = setting(
        {}, "A [mixture](tasks.md) of named tasks, each with its own data and reward.", kw_only=True
    )
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    sft: SFTConfig = field(default_factory=SFTConfig, kw_only=True)
    curriculum: CurriculumConfig = field(default_factory=CurriculumConfig, kw_only=True)
    reward: RewardConfig = field(default_factory=RewardConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    sglang: SGLangConfig = field(default_factory=SGLangConfig)
    weights: WeightsConfig = field(default_factory=WeightsConfig)
    delethink: DelethinkConfig = field(default_factory=DelethinkConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    importance: ImportanceConfig = field(default_factory=ImportanceConfig)
    kl: KLConfig = field(default_factory=KLConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    hosts: HostsConfig = field(default_factory=HostsConfig)
    telemetry: TelemetryConfig = field(default_factory=TelemetryConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
