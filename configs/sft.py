"""Supervised fine-tuning: the loss is the cross-entropy of the assistant's turns.

    python -m jaxrl.main --config=configs/sft.py

teaches SmolLM2-135M-Instruct to answer the built-in arithmetic task, for one epoch on a CPU.
--config.data.train=chats.jsonl trains on your own conversations, and holds some of them out.

    configs/sft.py:qwen3-8b    a TPU v6e-16

is a warm start for dapo.py:qwen3-8b, and needs your data.train. It has not run on that hardware.
docs/sft.md is the guide.
"""

from jaxrl.config import CheckpointConfig, Config, EvalConfig, ModelConfig, OptimizerConfig, SFTConfig
from jaxrl.presets import choose


def get_config(preset: str = "") -> Config:
    return choose("sft", preset, {"": laptop, "qwen3-8b": qwen3_8b})


def laptop() -> Config:
    """`steps` is 0, so that `sft.epochs` says how long to train. Unset, that is one epoch."""
    return Config(
        steps=0,
        sft=SFTConfig(enabled=True, batch_size=16, max_tokens=2048),
        optimizer=OptimizerConfig(learning_rate=5e-5, schedule="linear", final_fraction=0.1),
        eval=EvalConfig(every=50),
    )


def qwen3_8b() -> Config:
    """Rows of up to 16k tokens, for traces of reasoning."""
    return Config(
        steps=0,
        model=ModelConfig(path="Qwen/Qwen3-8B-Base", dtype="bfloat16"),
        sft=SFTConfig(enabled=True, batch_size=128, max_tokens=16384),
        optimizer=OptimizerConfig(learning_rate=1e-5, schedule="cosine", warmup_steps=20, final_fraction=0.1),
        eval=EvalConfig(every=100),
        checkpoint=CheckpointConfig(every=200),
    )
