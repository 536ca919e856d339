"""GRPO (arXiv 2402.03300), and the methods that differ from it in a few settings.

    python -m jaxrl.main --config=configs/grpo.py

takes SmolLM2-135M-Instruct from 16% to 62% on held-out arithmetic, on a CPU. These train on the same task:

    configs/grpo.py:dr-grpo       no division by the deviation or the length (arXiv 2503.20783)
    configs/grpo.py:rloo          the other responses' mean as the baseline (arXiv 2402.14740)
    configs/grpo.py:cispo         clips the ratio as a weight, so that every token keeps a gradient (arXiv 2506.13585)
    configs/grpo.py:distill       on-policy distillation from SmolLM2-360M-Instruct, with no reward
    configs/grpo.py:calculator    several turns, with a tool

The presets qwen2.5-1.5b-gsm8k, qwen2.5-1.5b-math, qwen2.5-3b-gsm8k and qwen2.5-3b-math are RLVRAMBench's runs with
LoRA, which took two A100s of 40 GB. They have not been trained here; docs/recipes.md says where they depart.
"""

from functools import partial

from jaxrl.config import (
    AlgorithmConfig,
    CheckpointConfig,
    Config,
    DataConfig,
    EvalConfig,
    KLConfig,
    ModelConfig,
    OptimizerConfig,
    RolloutConfig,
)
from jaxrl.presets import BOXED_PROMPT_TEMPLATE, choose, on_laptop

GSM8K_PROMPT_TEMPLATE = "{prompt}\n\nReason step by step, then give the final answer after ####."
CALCULATOR_PROMPT = (
    "You have a calculator. To use it, write only <calc>EXPRESSION</calc>, such as <calc>12 + 7</calc>. "
    "You are then told <result>19</result>, and reply with the answer."
)


def get_config(preset: str = "") -> Config:
    presets = {
        "": laptop,
        "dr-grpo": dr_grpo,
        "rloo": rloo,
        "cispo": cispo,
        "distill": distill,
        "calculator": calculator,
    }
    for size in ("1.5B", "3B"):
        presets[f"qwen2.5-{size.lower()}-gsm8k"] = partial(on_gsm8k, size)
        presets[f"qwen2.5-{size.lower()}-math"] = partial(on_math, size)
    return choose("grpo", preset, presets)


def laptop() -> Config:
    return on_laptop(AlgorithmConfig(reduction="trajectory_mean"))


def dr_grpo() -> Config:
    return on_laptop(AlgorithmConfig(advantage="mean", reduction="constant"))


def rloo() -> Config:
    """RLOO. REINFORCE sums over a response's tokens; `constant` differs from that by a fixed factor."""
    return on_laptop(AlgorithmConfig(advantage="leave_one_out", reduction="constant"))


def cispo() -> Config:
    """CISPO in two mini-batches. With one update for each batch the ratio would be 1, and never clipped."""
    return on_laptop(AlgorithmConfig(objective="cispo", clip_low=1.0, clip_high=4.0, mini_batches=2))


def distill() -> Config:
    """On-policy distillation. With no baseline to estimate, each response may as well have a prompt of its own."""
    config = on_laptop(AlgorithmConfig(advantage="none"))
    config.distill.teacher = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config.distill.estimator = "exact"
    config.rollout.prompts_per_step = 16
    config.rollout.samples_per_prompt = 1
    return config


def calculator() -> Config:
    config = laptop()
    config.data.system_prompt = CALCULATOR_PROMPT
    config.rollout.episode = "calculator"
    config.rollout.episode_args = {"max_calls": 1}
    config.rollout.max_new_tokens = 64
    return config


def on_gsm8k(size: str) -> Config:
    source = "openai/gsm8k:main"
    return qwen(size, DataConfig(source, source, prompt_template=GSM8K_PROMPT_TEMPLATE, max_prompt_tokens=256))


def on_math(size: str) -> Config:
    source = "DigitalLearningGmbH/MATH-lighteval:default"
    return qwen(size, DataConfig(source, source, prompt_template=BOXED_PROMPT_TEMPLATE, max_prompt_tokens=1792))


def qwen(size: str, data: DataConfig) -> Config:
    """RLVRAMBench's runs of 100 steps, with verl's defaults for what it leaves unset."""
    data.shuffle = False
    return Config(
        steps=100,
        seed=42,
        model=ModelConfig(path=f"Qwen/Qwen2.5-{size}-Instruct", dtype="bfloat16", lora_rank=64, lora_alpha=32.0),
        data=data,
        rollout=RolloutConfig(prompts_per_step=128, samples_per_prompt=5, max_new_tokens=1024),
        algorithm=AlgorithmConfig(clip_low=0.2, clip_high=0.2, dual_clip=3.0, reduction="token_mean"),
        kl=KLConfig(coef=0.001, estimator="k3", clamp=10.0),
        optimizer=OptimizerConfig(learning_rate=3e-6, weight_decay=0.01),
        eval=EvalConfig(every=20, max_problems=128, temperature=0.0),
        checkpoint=CheckpointConfig(every=80, every_seconds=1800.0),
    )
