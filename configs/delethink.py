"""Delethink (arXiv 2510.06557): thinking in chunks, each of which sees only the prompt and the trace's head and tail.

    python -m jaxrl.main --config=configs/delethink.py

trains SmolLM2-135M-Instruct on arithmetic, on a CPU, in chunks of a few tokens.

    configs/delethink.py:r1-1.5b-24k         the released recipe: 5 chunks, on 8 H100s in the paper
    configs/delethink.py:r1-1.5b-96k         its continuation, with 23 chunks
    configs/delethink.py:r1-1.5b-15-chunk    an earlier run, whose context of 8,192 includes the prompt

train DeepSeek-R1-Distill-Qwen-1.5B on DeepScaleR. They have not been trained here; docs/recipes.md says what they
infer and where they depart.
"""

from jaxrl.config import (
    AlgorithmConfig,
    CheckpointConfig,
    Config,
    DataConfig,
    DelethinkConfig,
    EvalConfig,
    ImportanceConfig,
    KLConfig,
    MemoryConfig,
    ModelConfig,
    OptimizerConfig,
    RewardConfig,
    RolloutConfig,
)
from jaxrl.presets import BOXED_PROMPT_TEMPLATE, choose, on_laptop


def get_config(preset: str = "") -> Config:
    presets = {"": laptop, "r1-1.5b-24k": released, "r1-1.5b-96k": continued, "r1-1.5b-15-chunk": fifteen_chunks}
    return choose("delethink", preset, presets)


def delethink() -> AlgorithmConfig:
    return AlgorithmConfig(clip_low=0.2, clip_high=0.26, dual_clip=3.0, reduction="trajectory_mean")


def laptop() -> Config:
    """This model has no `</think>`, so the reward is plain `math`."""
    config = on_laptop(delethink())
    config.rollout.episode = "delethink"
    config.rollout.max_new_tokens = 12
    config.delethink = DelethinkConfig(chunks=3, keep_head=2, keep_tail=6)
    return config


def released() -> Config:
    config = Config(
        steps=1000,
        model=ModelConfig(path="deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B", dtype="bfloat16"),
        data=DataConfig(
            train="agentica-org/DeepScaleR-Preview-Dataset",
            eval="HuggingFaceH4/aime_2024@train",
            prompt_template=BOXED_PROMPT_TEMPLATE,
            max_prompt_tokens=2048,
        ),
        reward=RewardConfig(name="think_math"),
        rollout=RolloutConfig(
            episode="delethink", prompts_per_step=128, samples_per_prompt=8, max_new_tokens=8192, temperature=0.6
        ),
        delethink=DelethinkConfig(chunks=5, keep_head=100, keep_tail=3996, budget="response"),
        algorithm=delethink(),
        importance=ImportanceConfig(level="token", action="clip", high=2.0),
        optimizer=OptimizerConfig(learning_rate=1e-6, weight_decay=0.0, clip_norm=1.0),
        memory=MemoryConfig(tokens_per_device=16896),  # two whole chunks, each with a prompt of up to 256
        eval=EvalConfig(every=25, samples_per_prompt=16),
        checkpoint=CheckpointConfig(every=0, every_seconds=1800.0),  # docs/recipes.md has the calculation
    )
    config.algorithm.mini_batches = 2
    config.algorithm.regroup = True
    return config


def continued() -> Config:
    """Longer traces, starting from the weights of the `r1-1.5b-24k` run."""
    config = released()
    config.steps = 150
    config.delethink.chunks = 23
    config.model.init_from = "runs/delethink-r1-1.5b-24k"
    return config


def fifteen_chunks() -> Config:
    config = released()
    config.steps = 500
    config.delethink.chunks = 15
    config.delethink.budget = "context"
    config.data.max_prompt_tokens = 1096
    config.data.replacement = True
    config.data.chat = False
    config.data.prefill = "\n<think>\n"
    config.algorithm.clip_high = 0.2
    config.algorithm.mini_batches = 4  # 256 traces in each
    config.memory.tokens_per_device = 16384
    config.kl = KLConfig(coef=0.001, estimator="k3", clamp=10.0)
    return config
