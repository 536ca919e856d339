"""DAPO (arXiv 2503.14476): GRPO with clip-higher, dynamic sampling, a token-level loss and overlong shaping.

    python -m jaxrl.main --config=configs/dapo.py

takes SmolLM2-135M-Instruct from about 15% to over 60% on held-out arithmetic, in 6 minutes on 2 CPU cores.

    configs/dapo.py:qwen3-8b         a TPU v6e-16
    configs/dapo.py:qwen3-30b-a3b    a TPU v5p-64, with routing replay

train on DAPO-Math-17k at 8,192 tokens, and need a run_dir that all hosts share. They have not run on that hardware;
docs/performance.md has the TPU compiler's figures for them.

    configs/dapo.py:qwen3.5-9b         a TPU v6e-16
    configs/dapo.py:qwen3.5-35b-a3b    a TPU v5p-64, with routing replay
    configs/dapo.py:gpt-oss-20b        a TPU v5p-32, with routing replay

are the same recipe on other models. They have not been trained, and fit that hardware by `jaxrl plan`'s estimate.

    configs/dapo.py:qwen2.5-32b      the paper's run, at 20,480 tokens, which took 128 GPUs

has not run here either; docs/recipes.md says where it departs.

    configs/dapo.py:deepseek-v4-flash    64 H200s shared with SGLang, or a TPU v5p-128 or larger

is the published recipe for that 284B model, at 20,480 tokens. It has only been compiled; see docs/deepseek-v4.md.
"""

from jaxrl.config import (
    AlgorithmConfig,
    CheckpointConfig,
    Config,
    DataConfig,
    EvalConfig,
    HostsConfig,
    ImportanceConfig,
    MemoryConfig,
    MeshConfig,
    ModelConfig,
    OptimizerConfig,
    RewardConfig,
    RolloutConfig,
    SGLangConfig,
)
from jaxrl.data.dapo_math import DAPO_PROMPT_TEMPLATE
from jaxrl.presets import choose, on_laptop


def get_config(preset: str = "") -> Config:
    presets = {
        "": laptop,
        "qwen3-8b": qwen3_8b,
        "qwen3-30b-a3b": qwen3_30b_a3b,
        "qwen3.5-9b": qwen3_5_9b,
        "qwen3.5-35b-a3b": qwen3_5_35b_a3b,
        "gpt-oss-20b": gpt_oss_20b,
        "qwen2.5-32b": qwen2_5_32b,
        "deepseek-v4-flash": deepseek_v4_flash,
    }
    return choose("dapo", preset, presets)


def dapo() -> AlgorithmConfig:
    return AlgorithmConfig(clip_low=0.2, clip_high=0.28, dual_clip=10.0, dynamic_sampling=True)


def laptop() -> Config:
    config = on_laptop(dapo())
    config.algorithm.overlong_buffer = 4
    config.algorithm.overlong_penalty = 0.5
    config.algorithm.max_refills = 1
    return config


def qwen3_8b() -> Config:
    """The paper's batch, schedule and evaluation. Its responses of 20,480 tokens are cut to fit a row of 8,192."""
    config = Config(
        steps=300,
        model=ModelConfig(path="Qwen/Qwen3-8B-Base", dtype="bfloat16"),
        data=DataConfig(
            train="open-r1/DAPO-Math-17k-Processed:all",
            eval="HuggingFaceH4/aime_2024@train",
            prompt_template=DAPO_PROMPT_TEMPLATE,
            max_prompt_tokens=1024,
        ),
        reward=RewardConfig(name="dapo_math"),
        rollout=RolloutConfig(
            prompts_per_step=512,
            samples_per_prompt=16,
            max_new_tokens=7168,
            stop_tokens=("<|im_end|>",),
            shard_weights=True,
        ),
        algorithm=dapo(),
        optimizer=OptimizerConfig(learning_rate=1e-6, warmup_steps=20, weight_decay=0.1),
        memory=MemoryConfig(tokens_per_device=8192),
        eval=EvalConfig(every=10, samples_per_prompt=32, top_p=0.7),
        checkpoint=CheckpointConfig(every=0, every_seconds=1800.0),  # docs/recipes.md has the calculation
        hosts=HostsConfig(coordinator="auto"),
    )
    config.algorithm.overlong_buffer = 1024
    config.algorithm.mini_batches = 16
    config.algorithm.regroup = True
    return config


def qwen2_5_32b() -> Config:
    """The paper's model and lengths."""
    config = qwen3_8b()
    config.model.path = "Qwen/Qwen2.5-32B"
    config.data.max_prompt_tokens = 2048
    config.rollout.max_new_tokens = 20480
    config.algorithm.overlong_buffer = 4096
    config.algorithm.max_refills = 9
    config.mesh.context = 4
    config.memory.tokens_per_device = 0
    return config


def qwen3_30b_a3b() -> Config:
    config = qwen3_8b()
    config.model.path = "Qwen/Qwen3-30B-A3B-Base"
    config.mesh.expert = 4
    config.algorithm.routing_replay = True
    config.rollout.shard_weights = False
    return config


def qwen3_5_9b() -> Config:
    config = qwen3_8b()
    config.model.path = "Qwen/Qwen3.5-9B-Base"
    return config


def qwen3_5_35b_a3b() -> Config:
    config = qwen3_30b_a3b()
    config.model.path = "Qwen/Qwen3.5-35B-A3B-Base"
    return config


def gpt_oss_20b() -> Config:
    """There is no base model. This one reasons before it answers, and at a low effort that fits the length."""
    config = qwen3_30b_a3b()
    config.model.path = "openai/gpt-oss-20b"
    config.data.template_args = {"reasoning_effort": "low"}
    config.rollout.stop_tokens = ()
    return config


def deepseek_v4_flash() -> Config:
    """LoongSage's recipe. It runs six pipeline stages, where this shards the weights over the data axis."""
    config = qwen3_8b()
    config.steps = 100
    config.model.path = "deepseek-ai/DeepSeek-V4-Flash"
    config.data.template_args = {"enable_thinking": True}
    config.rollout = RolloutConfig(
        engine="sglang", prompts_per_step=32, samples_per_prompt=8, max_new_tokens=20480, shard_weights=True
    )
    config.sglang = SGLangConfig(
        tensor=8,
        expert=8,
        colocate=True,
        # The published weights are quantised, and those that the trainer sends are not.
        args="""--json-model-override-args '{"quantization_config": null}'""",
    )
    algorithm = config.algorithm
    algorithm.dynamic_sampling = False
    algorithm.routing_replay = True
    algorithm.overlong_buffer = 4096
    algorithm.mini_batches = 2
    config.importance = ImportanceConfig(level="token", action="mask", low=0.5, high=2.0)
    config.optimizer = OptimizerConfig(learning_rate=1e-6, weight_decay=0.01)
    config.mesh = MeshConfig(expert=8, context=8)
    config.memory = MemoryConfig(tokens_per_device=2816, remat="full", offload_optimizer=True)
    config.checkpoint.every_seconds = 7200.0  # A checkpoint is 3.4 TB.
    return config
