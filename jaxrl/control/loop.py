"""The APPO loop: take an iteration's rollouts, learn from them, log, and now and then save and evaluate."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxrl.appo_config import AppoConfig
from jaxrl.control.learner import Learner
from jaxrl.control.sampling import Sampler
from jaxrl.control.scoring import score_policy
from jaxrl.errors import Stopped
from jaxrl.runs.checkpoints import Saver, items_of
from jaxrl.runs.run import Run, Wording
from jaxrl.telemetry.alarms import NonFiniteWatch
from jaxrl.telemetry.memory import MemoryMonitor
from jaxrl.telemetry.metrics import Line, Metrics
from jaxrl.telemetry.profiles import Profiler

_RECENT_GAMES = 100


def _status(line: Line) -> str:
    score = "no game over yet" if line["score/recent"] is None else f"score {line['score/recent']:,.1f}"
    return f"{score}, {line['time/frames_per_second']:,.0f} frames/s, lag {line['policy_lag/mean']:.1f}"


WORDING = Wording(position="{step:,} decisions", position_of_total="{step:,} of {steps:,} decisions", status=_status)


@dataclass
class Progress:
    """How far an Atari run has come."""

    step: int = 0  # decisions trained on
    updates: int = 0
    recent_scores: list[int] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)  # the step's line, so that a resume can finish it


class Loop:
    """Trains a policy on what the sampler's actors play."""

    def __init__(
        self, config: AppoConfig, learner: Learner, sampler: Sampler, monitor: MemoryMonitor, run: Run[Progress]
    ) -> None:
        self.config = config
        self.learner = learner
        self.sampler = sampler
        self.monitor = monitor
        self.run = run
        self.saver = Saver(run.folder.path, config.checkpoint, keep_best=True)
        self.profiler = Profiler(run.folder.path, config.telemetry.profile_steps)
        self.non_finite = NonFiniteWatch()
        self._stop_signal = 0

    def train(self, *, logged: bool) -> None:
        """Trains to the last step. `logged` says whether the step that it starts from has its line of metrics."""
        decisions = self.config.appo.decisions
        try:
            if not logged:
                self.evaluate_and_log()
            while not self.run.finished:
                self.check_stop()
                self.saver.check()
                self.profiler.start(self.run.step // decisions + 1)
                self.iterate(self.run.step + decisions)
                self.profiler.stop()
                if self.run.checkpoint_due():
                    self.save()
                self.evaluate_and_log()
        except Stopped:
            self.save()
            raise
        finally:
            self.profiler.stop()
            self.saver.wait()

    def iterate(self, step: int) -> None:
        """Takes one batch of rollouts, trains on it, and moves the run's progress to `step`."""
        started = time.monotonic()
        self.monitor.enter(step, "rollout")
        batch, games = self.sampler.take(self.check_stop)
        sampled = time.monotonic()
        self.monitor.enter(step, "actor_update")
        metrics = self.learner.learn(batch, self.run.step)
        self.run.folder.append("episode_metrics", [{"step": step, **game} for game in games])
        finished = time.monotonic()

        scores = [game["score"] for game in games]
        recent_scores = (self.run.progress.recent_scores + scores)[-_RECENT_GAMES:]
        stride = self.config.env.stride
        metrics |= {
            "score/mean": _mean(scores),
            "reward/mean": _mean([game["reward"] for game in games]),
            "episode/frames": _mean([game["frames"] for game in games]),
            "score/recent": _mean(recent_scores),
            "frames": step * stride,
            "actor_restarts": self.sampler.restarts,
            "time/step": finished - started,
            "time/trainer_idle": sampled - started,
            "time/train": finished - sampled,
            "time/frames_per_second": batch.actions.size * stride / (finished - started),
        }
        self.run.progress = Progress(step, self.learner.updates, recent_scores, metrics)

    def evaluate_and_log(self) -> None:
        """Logs the current step's line, with an evaluation if one is due."""
        evaluation = self.evaluate() if self.config.eval.games and self.run.evaluation_due() else {}
        line = self.run.log({**evaluation, **self.monitor.take_metrics()})
        self.non_finite.check(line)

    def evaluate(self) -> Metrics:
        """Scores the current weights: under every condition after the last step, and otherwise the interim ones."""
        step = self.run.step
        last = self.run.finished
        started = time.monotonic()
        self.monitor.enter(step, "validation")
        if last:
            self.sampler.close()  # frees the cores for the evaluation's own actors
        file = self.run.folder.path / "evaluations" / f"step_{step:06d}.jsonl"
        metrics = score_policy(self.config, self.learner, step, file, in_full=last, check_stop=self.check_stop)
        return metrics | {"time/eval": time.monotonic() - started}

    def save(self) -> None:
        """Starts to write a checkpoint, unless the current step has one."""
        if not self.run.unsaved:
            return
        state = self.learner.state
        items = items_of(state.trained) | {"normalisers": state.normalisers}
        score = _mean(self.run.progress.recent_scores)
        stored = self.run.folder.description  # an Atari checkpoint repeats all of config.json
        assert stored
        with self.run.saving() as record:
            self.monitor.enter(self.run.step, "checkpoint")
            self.saver.save(self.run.step, items, {**stored, **record}, score)

    def request_stop(self, signal_number: int) -> None:
        """Makes the loop save and stop at its next check. A signal handler or any thread may call it."""
        self._stop_signal = signal_number

    def check_stop(self) -> None:
        if self._stop_signal:
            raise self.run.stopped_by(self._stop_signal)


def _mean(values: Sequence[int]) -> float | None:
    return float(np.mean(values)) if values else None
