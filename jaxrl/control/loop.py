"""The APPO loop: take an iteration's rollouts, learn from them, log, and now and then save and evaluate."""

import dataclasses
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxrl.appo_config import AppoConfig
from jaxrl.control.learner import Learner
from jaxrl.control.sampling import Sampler
from jaxrl.errors import Stopped
from jaxrl.runs.checkpoints import Saver, items_of
from jaxrl.runs.run_folder import RunFolder
from jaxrl.telemetry.alarms import NonFiniteWatch
from jaxrl.telemetry.compiles import CompileCounter
from jaxrl.telemetry.display import Display
from jaxrl.telemetry.memory import MemoryMonitor
from jaxrl.telemetry.profiles import Profiler

log = logging.getLogger("jaxrl")

_RECENT_GAMES = 100


@dataclass
class Progress:
    step: int = 0  # decisions trained on
    updates: int = 0
    recent_scores: list[int] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)  # the step's line, so that a resume can finish it

    @property
    def score(self) -> float | None:
        return float(np.mean(self.recent_scores)) if self.recent_scores else None


@dataclass
class Loop:
    config: AppoConfig
    learner: Learner
    sampler: Sampler
    evaluate: Callable[[int, bool, Callable[[], None]], dict[str, Any]]
    folder: RunFolder
    display: Display
    monitor: MemoryMonitor
    progress: Progress
    stop_signal: int = 0

    def __post_init__(self) -> None:
        self.saver = Saver(self.folder.path, self.config.checkpoint, keep_best=True)
        self.profiler = Profiler(self.folder.path, self.config.telemetry.profile_steps)
        self.compiles, self.non_finite = CompileCounter(), NonFiniteWatch()
        self.saved_step, self.saved_at = self.progress.step, time.monotonic()

    def run(self, *, logged: bool) -> None:
        try:
            if not logged:
                self.evaluate_and_log()
            while self.progress.step < self.config.steps:
                self.check_stop()
                self.saver.check()
                self.profiler.start(self.progress.step // self.config.appo.decisions + 1)
                self.iterate(self.progress.step + self.config.appo.decisions)
                self.profiler.stop()
                if self.checkpoint_due():
                    self.save()
                self.evaluate_and_log()
        except Stopped:
            self.save()
            raise
        finally:
            self.profiler.stop()
            self.saver.wait()

    def iterate(self, step: int) -> None:
        started, stride = time.monotonic(), self.config.env.stride
        self.monitor.enter(step, "rollout")
        batch, games = self.sampler.take(self.check_stop)
        sampled = time.monotonic()
        self.monitor.enter(step, "actor_update")
        metrics = self.learner.learn(batch, self.progress.step)
        self.folder.append("episode_metrics", [{"step": step, **game} for game in games])
        for name, key in (("score/mean", "score"), ("reward/mean", "reward"), ("episode/frames", "frames")):
            metrics[name] = float(np.mean([game[key] for game in games])) if games else None
        seconds, scores = time.monotonic() - started, self.progress.recent_scores + [game["score"] for game in games]
        self.progress = Progress(step, self.learner.updates, scores[-_RECENT_GAMES:], metrics)
        metrics |= {
            "score/recent": self.progress.score,
            "frames": step * stride,
            "actor_restarts": self.sampler.restarts,
        }
        metrics |= {
            "time/step": seconds,
            "time/trainer_idle": sampled - started,
            "time/train": started + seconds - sampled,
        }
        metrics["time/frames_per_second"] = batch.actions.size * stride / seconds

    def evaluate_and_log(self) -> None:
        step, last = self.progress.step, self.progress.step >= self.config.steps
        line: dict[str, Any] = {"step": step, **self.progress.metrics}
        if self.config.eval.games and (last or not step or self.passed(self.config.eval.every)):
            started = time.monotonic()
            self.monitor.enter(step, "validation")
            if last:
                self.sampler.close()
            line |= self.evaluate(step, last, self.check_stop) | {"time/eval": time.monotonic() - started}
        line |= self.monitor.take_metrics() | {"compiles": self.compiles.take()}
        self.folder.append("metrics", [line])
        self.display.show(line)
        self.non_finite.check(line)

    def passed(self, every: int) -> bool:
        """Whether the last iteration reached a multiple of `every` decisions."""
        return bool(every) and self.progress.step % every < self.config.appo.decisions

    def checkpoint_due(self) -> bool:
        config = self.config.checkpoint
        by_steps = (
            self.passed(config.every) or self.passed(config.keep_every) or self.progress.step >= self.config.steps
        )
        return by_steps or 0 < config.every_seconds <= time.monotonic() - self.saved_at

    def save(self) -> None:
        state, progress = self.learner.state, self.progress
        if progress.step > self.saved_step and self.folder.description:
            self.monitor.enter(progress.step, "checkpoint")
            scales = {"inputs": state.inputs._asdict(), "returns": state.returns._asdict()}
            record = self.folder.description | {"progress": dataclasses.asdict(progress)}
            self.saver.save(progress.step, items_of(state.trained) | {"normalisers": scales}, record, progress.score)
            self.saved_step, self.saved_at = progress.step, time.monotonic()

    def check_stop(self) -> None:
        if self.stop_signal:
            message = f"Stopped after {self.progress.step:,} decisions. Run the same command to resume."
            raise Stopped(message, 128 + self.stop_signal)


def status(line: dict[str, Any]) -> str:
    score = "no game over yet" if line["score/recent"] is None else f"score {line['score/recent']:,.1f}"
    return f"{score}, {line['time/frames_per_second']:,.0f} frames/s, lag {line['policy_lag/mean']:.1f}"
