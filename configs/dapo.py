"""DAPO (arXiv 2503.14476): GRPO with clip-higher, dynamic sampling, a token-level loss and overlong shaping.

python -m jaxrl.main --config=configs/dapo.py
"""

from jaxrl.config import Config


def get_config(preset: str = "") -> Config:
    config = Config(run_dir="runs/dapo", steps=25)
    algorithm = config.algorithm
    algorithm.clip_high, algorithm.dual_clip, algorithm.dynamic_sampling = 0.28, 10.0, True
    algorithm.overlong_buffer, algorithm.overlong_penalty = 4, 0.5
    algorithm.max_refills = 1
    config.optimizer.learning_rate = 2e-5
    config.memory.remat = "none"
    return config
