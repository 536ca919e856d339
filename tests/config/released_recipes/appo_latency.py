"""APPO on Atari, with actions that arrive 33 to 100 ms after they were chosen. It needs the `atari` extra.

    python -m jaxrl.main --config=configs/appo_latency.py

trains on DemonAttack for a few minutes on a CPU, which is too short to beat a random policy, then scores each latency.

    configs/appo_latency.py:cpu          the same for long enough to learn; 8 times a random score in half an hour
    configs/appo_latency.py:published    Latency-Sensitive Bench's run: 512 games at once, 25M decisions
"""

from jaxrl.appo_config import AppoConfig, EnvConfig, GamesConfig, LearnerConfig
from jaxrl.presets import choose


def get_config(preset: str = "") -> AppoConfig:
    return choose("appo_latency", preset, {"": laptop, "cpu": on_cpu, "published": published})


def laptop() -> AppoConfig:
    """Small batches, ReLU and a clipped gradient learn sooner than the published settings."""
    learner = LearnerConfig(rollout=32, batch_size=256, mini_batches=4, clip=0.15, entropy_coef=0.01)
    config = AppoConfig(steps=65_536, appo=learner, eval=GamesConfig(games=4))
    config.network.activation, config.optimizer.clip_norm = "relu", 0.5
    config.optimizer.learning_rate, config.optimizer.final_fraction = 4e-4, 0.2
    return config


def on_cpu() -> AppoConfig:
    config = laptop()
    config.steps, config.eval.games = 1_024_000, 100
    # The same span of time as 12 consecutive frames, for half the work.
    config.env.frame_stack, config.env.stack_by = 4, "decision"
    return config


def published() -> AppoConfig:
    evaluation = GamesConfig(every=1_000_000)
    evaluation.interim_conditions = evaluation.conditions
    return AppoConfig(env=EnvConfig(count=512), eval=evaluation)
