"""Every setting of an Atari run. `docs/config.md` is generated from these classes."""

import math
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from jaxrl.config.fields import setting
from jaxrl.config.language import CheckpointConfig, OptimizerConfig, TelemetryConfig, WandbConfig
from jaxrl.errors import UserError

_FRAMES = r"\d+(?:\.\d+)?"


@dataclass(slots=True)
class EnvConfig:
    game: str = setting("DemonAttack", "Any single-player game of ale-py, such as `Pong` or `space_invaders`.")
    count: int = setting(32, "Games played at once.", low=1)
    env_fps: float = setting(60.0, "Emulator frames in a simulated second.", above=0)
    obs_fps: float = setting(15.0, "Decisions in a simulated second. It must divide `env_fps`.", above=0)
    frame_stack: int = setting(12, "Frames in an observation.", low=1, high=64)
    stack_by: Literal["frame", "decision"] = setting("frame", "Stack consecutive frames, or each decision's last.")
    noops: int = setting(30, "A game starts with up to this many no-ops, and then FIRE.", low=0)
    sticky: float = setting(0.0, "Chance that a frame repeats the last frame's action.", low=0, high=1)
    life_ends_episode: bool = setting(True, "Losing a life ends a training episode, while the game goes on.")
    clip_rewards: bool = setting(True, "Train on the sum of each frame's reward's sign.")
    max_frames: int = setting(25_000, "A training episode is cut here, without bootstrapping.", low=1)

    @property
    def stride(self) -> int:
        """The number of emulator frames that one decision lasts."""
        return round(self.env_fps / self.obs_fps)


@dataclass(slots=True)
class LatencyConfig:
    kind: Literal["fixed", "uniform", "normal"] = setting("uniform", "How an action's delay is drawn.")
    mean_ms: float = setting(66.6, "The `fixed` delay, or the mean of `normal`.", low=0)
    std_ms: float = setting(16.6, "The deviation of `normal`.", low=0)
    min_ms: float = setting(33.3, "The least of `uniform`; `normal` is clamped to it.", low=0)
    max_ms: float = setting(100.0, "The most of `uniform`; `normal` is clamped to it.", low=0)
    per_episode: bool = setting(False, "Draw one delay for each episode, not for each decision.")
    ordering: Literal["latest_ready", "issue_order_fifo"] = setting("latest_ready", "Which ready action applies.")
    hold: Literal["hold_one_stride", "hold", "one_frame_then_noop"] = setting(
        "hold_one_stride", "An action lasts a decision's frames, until it is replaced, or one frame."
    )
    seed: int = setting(0, "Seeds the delays, and nothing else.", low=0)


@dataclass(slots=True)
class NetworkConfig:
    core: Literal["none", "gru"] = setting("none", "A recurrent layer before the heads, trained over whole rollouts.")
    activation: Literal["elu", "relu"] = setting("elu", "After each convolution and the dense layer.")
    width: int = setting(512, "Units of the dense layer and of the core.", low=1)
    dtype: Literal["float32", "bfloat16"] = setting("float32", "Compute type. Weights are always float32.")


@dataclass(slots=True)
class LearnerConfig:
    """The `appo` section: batch sizes and the objective."""

    rollout: int = setting(64, "Consecutive decisions in a rollout.", low=1)
    batch_size: int = setting(1024, "Decisions in a mini-batch: a whole number of rollouts for each device.", low=2)
    mini_batches: int = setting(8, "Mini-batches in an iteration.", low=1)
    epochs: int = setting(2, "Passes over an iteration's mini-batches, in order.", low=1)
    advantage: Literal["gae", "vtrace"] = setting("gae", "From the stored values, or from the current ones.")
    gamma: float = setting(0.99, "Discount for each decision.", low=0, high=1)
    gae_lambda: float = setting(0.95, "GAE's lambda.", low=0, high=1)
    clip: float = setting(0.1, "The ratio is clipped to [1 / (1 + `clip`), 1 + `clip`].", above=0)
    value_clip: float | None = setting(0.2, "A value may move this far before it is clipped.", above=0)
    value_coef: float = setting(0.5, "Weight of the squared value error.", low=0)
    entropy_coef: float = setting(0.003, "Weight of the entropy bonus.", low=0)
    max_policy_lag: int = setting(300, "Decisions this many updates old, or older, are masked.", low=1)
    normalise_inputs: bool = setting(True, "Standardise each pixel of each stacked frame.")
    normalise_returns: bool = setting(True, "The critic predicts standardised returns.")
    devices: int = setting(0, "Devices that split each mini-batch; 0 for all of this machine's.", low=0)

    @property
    def decisions(self) -> int:
        """The number of decisions that one iteration trains on."""
        return self.batch_size * self.mini_batches


@dataclass(slots=True)
class ActorsConfig:
    count: int = setting(0, "Emulator processes; 0 for one on each core, with at least 8 games each.", low=0)
    asynchronous: bool = setting(True, "Sample while the learner updates. Off takes turns, and repeats exactly.")
    timeout: float = setting(60.0, "Seconds that an actor may take over a decision before it is replaced.", above=0)
    restarts: int = setting(3, "Actors that may be replaced. After that the run saves and exits.", low=0)


@dataclass(slots=True)
class GamesConfig:
    """The `eval` section: the whole games that score a policy."""

    games: int = setting(100, "Whole games for each condition; 0 turns evaluation off.", low=0)
    conditions: tuple[str, ...] = setting(
        ("train", *(f"fixed_{frames}" for frames in range(6)), "normal_4_1", "uniform_2_6"),
        "Latencies scored after training and by `jaxrl eval`; see [Atari](atari.md#evaluation).",
    )
    every: int = setting(0, "Decisions between evaluations; 0 for only before and after training.", low=0)
    interim_conditions: tuple[str, ...] = setting(("train",), "Latencies scored before and during training.")
    policy: Literal["greedy", "sampled", "random"] = setting("greedy", "How actions are chosen.")
    max_frames: int = setting(36_000, "A game is cut here.", low=1)
    video: bool = setting(True, "Film one game after training and in `jaxrl eval`.")


@dataclass(slots=True)
class AppoConfig:
    """The settings of a run that trains APPO on Atari."""

    run_dir: str = setting("runs/appo", "Folder of the run, local or `gs://`. Running again resumes it.")
    steps: int = setting(25_000_000, "Decisions to train on, rounded up to whole iterations.", low=1)
    seed: int = setting(0, "Seeds the weights, the actions and the games' starts.", low=0)
    env: EnvConfig = field(default_factory=EnvConfig)
    latency: LatencyConfig = field(default_factory=LatencyConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    appo: LearnerConfig = field(default_factory=LearnerConfig)
    actors: ActorsConfig = field(default_factory=ActorsConfig)
    eval: GamesConfig = field(default_factory=GamesConfig)
    optimizer: OptimizerConfig = field(
        default_factory=lambda: OptimizerConfig(learning_rate=3.03e-4, schedule="linear", eps=1e-5, clip_norm=None)
    )
    checkpoint: CheckpointConfig = field(default_factory=lambda: CheckpointConfig(every=0, every_seconds=120, keep=5))
    telemetry: TelemetryConfig = field(default_factory=TelemetryConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)


def condition(name: str, config: AppoConfig) -> LatencyConfig:
    """The latency that a name such as `fixed_3` stands for, with the run's ordering, hold policy and seed."""
    trained = config.latency
    if name == "train":
        return trained
    frame_ms = 1000 / config.env.env_fps
    latency = partial(LatencyConfig, ordering=trained.ordering, hold=trained.hold, seed=trained.seed)
    unclamped = partial(latency, min_ms=0, max_ms=math.inf)
    if found := re.fullmatch(rf"fixed_({_FRAMES})", name):
        return unclamped(kind="fixed", mean_ms=float(found[1]) * frame_ms, std_ms=0.0)
    if found := re.fullmatch(rf"normal_({_FRAMES})_({_FRAMES})", name):
        mean_ms, std_ms = (float(frames) * frame_ms for frames in found.groups())
        return unclamped(kind="normal" if std_ms else "fixed", mean_ms=mean_ms, std_ms=std_ms)
    if found := re.fullmatch(rf"uniform_({_FRAMES})_({_FRAMES})", name):
        min_ms, max_ms = (float(frames) * frame_ms for frames in found.groups())
        if min_ms <= max_ms:
            return latency(kind="uniform", min_ms=min_ms, max_ms=max_ms)
    raise UserError(
        f"{name!r} is no latency condition. Give `train`, or frames that are not negative, as in fixed_3, "
        "normal_4_1 (mean, deviation) or uniform_2_6 (least, most)."
    )
