"""PPO (arXiv 1707.06347) with a critic and generalised advantage estimation.

    python -m jaxrl.main --config=configs/ppo.py

takes SmolLM2-135M-Instruct from 16% to 57% on held-out arithmetic, on a CPU, with a second copy as the critic.

    configs/ppo.py:qwen2.5-1.5b-gsm8k

is grpo.py:qwen2.5-1.5b-gsm8k with the PPO settings of the same study, and all weights trained. It has not been trained
here; docs/recipes.md says where it departs.
"""

from jaxrl.config import AlgorithmConfig, Config, CriticConfig, KLConfig, OptimizerConfig
from jaxrl.flags import load_config
from jaxrl.presets import choose, on_laptop


def get_config(preset: str = "") -> Config:
    return choose("ppo", preset, {"": laptop, "qwen2.5-1.5b-gsm8k": qwen_on_gsm8k})


def ppo() -> AlgorithmConfig:
    return AlgorithmConfig(advantage="gae", gamma=1.0, gae_lambda=1.0, whiten=True)


def laptop() -> Config:
    config = on_laptop(ppo())
    config.critic = CriticConfig(enabled=True, optimizer=OptimizerConfig(learning_rate=1e-4))
    return config


def qwen_on_gsm8k() -> Config:
    config = load_config("grpo:qwen2.5-1.5b-gsm8k")
    config.model.lora_rank, config.optimizer.learning_rate = 0, 1e-6
    config.algorithm, config.kl = ppo(), KLConfig(coef=0.001, estimator="k1", placement="reward")
    config.algorithm.dual_clip = 3.0
    optimizer = OptimizerConfig(learning_rate=1e-5, weight_decay=0.01)
    config.critic = CriticConfig(enabled=True, value_clip=0.5, optimizer=optimizer)
    return config
