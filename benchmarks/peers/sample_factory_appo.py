"""Sample Factory's APPO with the published settings, on jaxrl's emulator and latency model."""

import os
import tempfile
from typing import Any

import gymnasium
import numpy as np
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks.atari import Iterations, watch
from jaxrl.appo_config import EnvConfig, LatencyConfig
from jaxrl.control.game import Game, Play


class DemonAttack(gymnasium.Env):
    def __init__(self, name: str, cfg: Any = None, env_config: Any = None, render_mode: Any = None) -> None:
        self._game, self._over, self._stream = Game(EnvConfig()), True, [env_config.env_id if env_config else 0, 0]
        self.action_space = gymnasium.spaces.Discrete(len(self._game.actions))
        self.observation_space = gymnasium.spaces.Box(0, 255, self._game.stack.shape, np.uint8)

    def reset(self, **_: Any) -> tuple[np.ndarray, dict]:
        if self._over:
            self._stream[1] += 1
            self._game.start(Play(LatencyConfig(), 0, tuple(self._stream)))
        self._over = False
        return self._game.stack, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, ended, result = self._game.step(int(action))
        self._over = bool(result)
        return self._game.stack, reward, ended, False, {}


class Turns(AlgoObserver):
    def __init__(self, watched: Iterations) -> None:
        self._watched = watched

    def on_training_step(self, runner: Any, training_iteration_since_resume: int) -> None:
        self._watched.end_one()


def measure(
    games: int, rollout: int, batch_size: int, mini_batches: int, iterations: int, serial: bool
) -> dict[str, Any]:
    watched = watch(iterations)
    decisions = batch_size * mini_batches
    workers = 1 if serial else min(len(os.sched_getaffinity(0)), games // 2)
    register_env("demon_attack", DemonAttack)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "env": "demon_attack",
            "train_dir": folder,
            "device": "cpu",
            "serial_mode": serial,
            "async_rl": not serial,
            "num_workers": workers,
            "num_envs_per_worker": games // workers,
            "worker_num_splits": 1 if serial else 2,
            "set_workers_cpu_affinity": False,
            "decorrelate_envs_on_one_worker": False,
            "decorrelate_experience_max_seconds": 0,
            "heartbeat_reporting_interval": 3600,  # its workers are silent during the other sides' turns
            "save_every_sec": 3600,  # its clock runs in them too
            "rollout": rollout,
            "batch_size": batch_size,
            "num_batches_per_epoch": mini_batches,
            "num_epochs": 2,
            "train_for_env_steps": iterations * decisions - 1,
            "encoder_conv_architecture": "convnet_atari",
            "nonlinearity": "elu",
            "use_rnn": False,
            "obs_scale": 255.0,
            "normalize_input": True,
            "normalize_returns": True,
            "max_grad_norm": 0,
            "max_policy_lag": 300,
            "ppo_clip_value": 0.2,
            "learning_rate": 3.03e-4,
            "adam_eps": 1e-5,
        }
        flags = [f"--{key}={value}" for key, value in settings.items()]
        _, runner = make_runner(parse_full_cfg(parse_sf_args(flags)[0], flags))
        runner.register_observer(Turns(watched))
        if runner.init() or runner.run():
            raise RuntimeError("Sample Factory failed.")
    return {"all_gib": watched.peak_gib}
