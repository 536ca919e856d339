"""Starts what reinforcement learning needs: episodes, rewards, problems and a sampler."""

import itertools
from contextlib import ExitStack

from etils import epath

from jaxrl.config import Config
from jaxrl.data.text import decoder_of
from jaxrl.hosts.remote import Remote
from jaxrl.learner.auxiliary import check_auxiliary
from jaxrl.learner.objectives import check_objective
from jaxrl.planning import shapes
from jaxrl.rollout.groups import TaskRunners
from jaxrl.rollout.mixture import Mixture
from jaxrl.runs.run import Wording
from jaxrl.runs.run_folder import RunFolder
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.telemetry.metrics import Line
from jaxrl.trainer.announcements import announce_prompts
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.engines import EngineNeeds, StartEngine, prepare_engine, start_sampler
from jaxrl.trainer.event_loop import EventLoop
from jaxrl.trainer.harnesses import start_harnesses
from jaxrl.trainer.reference import check_reference
from jaxrl.trainer.run_control import RunControl
from jaxrl.trainer.sources.rollouts import Rollouts
from jaxrl.trainer.sources.types import Evaluated
from jaxrl.trainer.tasks import data_fingerprint, load_data, load_held_out_sets, make_evaluator, prompting_of
from jaxrl.trainer.worker import Worker


def _status(line: Line) -> str:
    return (
        f"reward {line['reward/mean']:.2f}, {line['time/tokens_per_second']:,.0f} tok/s, "
        f"sample {line['time/sample']:.1f}s, train {line['time/train']:.1f}s"
    )


class RolloutSetup:
    def __init__(self, config: Config) -> None:
        self._start_engine = prepare_engine(config)

    def load(self, base: BaseModel, folder: RunFolder, cleanup: ExitStack) -> "_Tasks":
        return _Tasks(base, self._start_engine, folder, cleanup)

    def load_held_out(self, base: BaseModel, folder: RunFolder, cleanup: ExitStack) -> "_HeldOutSets":
        return _HeldOutSets(base, self._start_engine, folder, cleanup)


class _Tasks:
    """A run's tasks and held-out sets."""

    wording = Wording(position="step {step}", position_of_total="step {step} of {steps}", status=_status)

    def __init__(self, base: BaseModel, start_engine: StartEngine, folder: RunFolder, cleanup: ExitStack) -> None:
        config = base.config
        harnesses, eval_harnesses = start_harnesses(config, cleanup)  # first, so that a mistake costs no download
        for harness in harnesses.values():
            harness.scorer.warm_up()
        check_reference(config, base, folder)
        base.check()
        model = base.model
        check_objective(config)
        check_auxiliary(model, config, base.tokenizer.get_vocab())

        tasks, held_out = load_data(harnesses, eval_harnesses, base, folder)
        longest_prompt = max(each.longest_prompt for each in (*tasks.values(), *held_out.values()))
        self._limits = shapes.sampling_limits(config, model.arch, longest_prompt)
        self._base = base
        self._start_engine = start_engine
        self._tasks = tasks
        self._held_out = held_out
        self.packing = shapes.packing_spec(config, model, max(task.longest_prompt for task in tasks.values()))
        self.fingerprint = data_fingerprint(tasks)
        self.steps = config.steps

    def announce(self) -> None:
        announce_prompts(self._base.config, self._tasks.values())
        for each, task in itertools.product(self._held_out.values(), self._tasks.values()):
            each.problems.prompts.warn_if_trained_on(task.problems.prompts, each.setting)

    def start(self, worker: Remote[Worker], loop: EventLoop, cleanup: ExitStack) -> SamplerSpec | None:
        needs = EngineNeeds(self._base, worker, self._limits.sequence, training=True)
        self._engine = start_sampler(self._start_engine, needs, loop, cleanup)
        return self._engine.embedded

    def source(self, control: RunControl, loop: EventLoop) -> Rollouts:
        config = self._base.config
        engine = self._engine
        tasks = self._tasks
        progress = control.run.progress
        if engine.probe:
            loop.run(engine.probe(next(iter(tasks.values())).problems, self.packing, progress.step))
        sampler = engine.sampler
        decoder_of(self._base.tokenizer)  # It is built now, while programs compile, and not while the devices wait.
        mixture = Mixture({name: task.source for name, task in tasks.items()}, config, progress.draws, progress.mixture)
        runners = TaskRunners(sampler, {name: task.runner(sampler) for name, task in tasks.items()})
        collector = engine.make_collector(runners, mixture, config)
        evaluator = make_evaluator(self._held_out, sampler, config)
        return Rollouts(config, control, self._base.tokenizer, self.packing, sampler, mixture, collector, evaluator)


class _HeldOutSets:
    def __init__(self, base: BaseModel, start_engine: StartEngine, folder: RunFolder, cleanup: ExitStack) -> None:
        config = base.config
        _, harnesses = start_harnesses(config, cleanup, training=False)
        base.check()
        self._sets = load_held_out_sets(harnesses, prompting_of(base, folder))
        longest_prompt = max(each.longest_prompt for each in self._sets.values())
        self._limits = shapes.sampling_limits(config, base.model.arch, longest_prompt)
        self._base = base
        self._start_engine = start_engine

    def announce(self) -> None:
        config = self._base.config
        announce_prompts(config, list(self._sets.values())[: max(1, len(config.tasks))])

    def evaluate(
        self, worker: Remote[Worker], loop: EventLoop, cleanup: ExitStack, step: int, checkpoint: epath.Path | None
    ) -> Evaluated:
        needs = EngineNeeds(self._base, worker, self._limits.sequence, training=False)
        engine = start_sampler(self._start_engine, needs, loop, cleanup)
        evaluator = make_evaluator(self._sets, engine.sampler, self._base.config)
        loop.run(worker.call(Worker.load_for_sampling, engine.embedded, checkpoint))
        loop.run(engine.sampler.publish(step))
        return loop.run(evaluator.run(step))
