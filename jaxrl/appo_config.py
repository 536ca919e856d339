"""The public name of `jaxrl.config.appo`: the sections of an Atari config."""

from jaxrl.config.appo import (
    ActorsConfig,
    AppoConfig,
    EnvConfig,
    GamesConfig,
    LatencyConfig,
    LearnerConfig,
    NetworkConfig,
    condition,
)
from jaxrl.config.language import CheckpointConfig, OptimizerConfig, TelemetryConfig, WandbConfig

__all__ = [
    "ActorsConfig",
    "AppoConfig",
    "CheckpointConfig",
    "EnvConfig",
    "GamesConfig",
    "LatencyConfig",
    "LearnerConfig",
    "NetworkConfig",
    "OptimizerConfig",
    "TelemetryConfig",
    "WandbConfig",
    "condition",
]
