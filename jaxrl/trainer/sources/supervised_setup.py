"""Starts what supervised fine-tuning needs: the rows to train on, and those that are held out."""

import hashlib
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from etils import epath

from jaxrl.checks import config_warnings
from jaxrl.config import Config
from jaxrl.config.supervised import held_out_count, splits_off_held_out_rows, total_steps
from jaxrl.config.tasks import entry_of, held_out_configs
from jaxrl.config.values import describe_setting
from jaxrl.data.supervised.examples import ExampleMaker, Survey
from jaxrl.data.supervised.store import Demonstrations, load_demonstrations
from jaxrl.data.supervised.turns import TurnMarker
from jaxrl.errors import UserError, naming
from jaxrl.hosts.remote import Remote
from jaxrl.learner.packing import PackingSpec
from jaxrl.planning import shapes
from jaxrl.runs import checkpoints
from jaxrl.runs.run import Wording
from jaxrl.runs.run_folder import RunFolder
from jaxrl.telemetry.example_records import marked_text
from jaxrl.telemetry.metrics import Line
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.event_loop import EventLoop
from jaxrl.trainer.run_control import RunControl
from jaxrl.trainer.sources.held_out_loss import HeldOutLoss
from jaxrl.trainer.sources.lazy_examples import LazyExamples
from jaxrl.trainer.sources.supervised import Supervised
from jaxrl.trainer.sources.types import Evaluated
from jaxrl.trainer.worker import Worker

log = logging.getLogger("jaxrl")


def _status(line: Line) -> str:
    loss = "no rows" if line["loss"] is None else f"loss {line['loss']:.3f}"
    return f"{loss}, epoch {line['epoch']:.2f}, {line['time/tokens_per_second']:,.0f} tok/s"


class SupervisedSetup:
    def load(self, base: BaseModel, folder: RunFolder, cleanup: ExitStack) -> "_TrainingRows":
        _check_batch_size(base.config, folder)
        return _TrainingRows(_Loader(base, folder, cleanup))

    def load_held_out(self, base: BaseModel, folder: RunFolder, cleanup: ExitStack) -> "_HeldOutRows":
        return _HeldOutRows(_Loader(base, folder, cleanup))


class _Loader:
    """Reads a run's sources, and surveys each."""

    def __init__(self, base: BaseModel, folder: RunFolder, cleanup: ExitStack) -> None:
        base.check()
        self.base = base
        self.config = base.config
        arch = base.model.arch
        most = min(self.config.sft.max_tokens, arch.max_positions)
        limit = f"sft.max_tokens={most}" if most == self.config.sft.max_tokens else f"the model's {most} positions"
        marker = TurnMarker(self.config.data, base.tokenizer, base.stop_tokens, folder.started)
        self._maker = ExampleMaker(marker, base.tokenizer, arch.vocab, most, limit)
        self._surveys: list[Survey] = []
        self._thread = ThreadPoolExecutor(1, "jaxrl-tokenising")
        cleanup.callback(self._thread.shutdown, wait=False, cancel_futures=True)

    def training_rows(self) -> tuple[LazyExamples, LazyExamples]:
        """The rows of `data.train` that are trained on, and those that stand in for `data.eval`."""
        config = self.config
        source = load_demonstrations(config.data.train, "train", config, self.base.tokenizer, "data.train")
        self._surveys.append(self._maker.survey(source))
        is_held_out = np.zeros(len(source), bool)
        # Whatever the run's seed, so that the losses of several runs compare.
        chosen = np.random.default_rng(0).choice(len(source), held_out_count(config, len(source)), replace=False)
        is_held_out[chosen] = True
        if len(chosen):
            log.info(f"{source.name}: {len(chosen):,} row(s) are held out for eval/loss, since data.eval is not set.")
        held_out = np.flatnonzero(is_held_out)[: config.eval.max_problems or None]
        return self._rows(source, np.flatnonzero(~is_held_out)), self._rows(source, held_out)

    def held_out_sets(self, split_off: LazyExamples | None) -> dict[str, LazyExamples]:
        sets = {"": split_off} if split_off else {}
        for name, own in held_out_configs(self.config).items():
            if not name and splits_off_held_out_rows(self.config):
                continue
            entry = entry_of(self.config, name)
            most = own.eval.max_problems or None
            with naming(entry):
                source = load_demonstrations(
                    own.data.eval, "test", own, self.base.tokenizer, entry or "data.eval", most
                )
                self._surveys.append(self._maker.survey(source))
            sets[name] = self._rows(source, np.arange(len(source)))
        return sets

    def packing(self, batch_size: int) -> PackingSpec:
        """A shape that holds all that has been read."""
        spec = shapes.packing_spec(self.config, self.base.model, max(survey.longest for survey in self._surveys))
        return replace(spec, trajectories=batch_size, sequences=max(survey.sequences for survey in self._surveys))

    def show_an_example(self) -> None:
        text = marked_text(self._surveys[0].first, self.base.tokenizer)
        log.info("A row, as the model sees it. The loss falls on what is between [[ and ]]:\n%s", text)

    def _rows(self, source: Demonstrations, positions: np.ndarray) -> LazyExamples:
        return LazyExamples(source, positions, self._maker, self._thread)


class _TrainingRows:
    wording = Wording(position="step {step}", position_of_total="step {step} of {steps}", status=_status)

    def __init__(self, loader: _Loader) -> None:
        config = loader.config
        self._loader = loader
        self._rows, split_off = loader.training_rows()
        self._held_out = loader.held_out_sets(split_off)
        self.packing = loader.packing(min(config.sft.batch_size, len(self._rows)))
        self.steps = total_steps(config, len(self._rows), self.packing.trajectories)
        self.fingerprint = _fingerprint(self._rows, config)

    def announce(self) -> None:
        self._loader.show_an_example()
        for warning in config_warnings(self._loader.config):
            log.warning(warning)
        size = self.packing.trajectories
        epochs = self.steps * size / len(self._rows)
        log.info(f"Fine-tuning on {len(self._rows):,} rows: {self.steps:,} steps of {size:,}, or {epochs:.2f} epochs.")

    def start(self, worker: Remote[Worker], loop: EventLoop, cleanup: ExitStack) -> None:
        """There is no sampler."""

    def source(self, control: RunControl, loop: EventLoop) -> Supervised:
        held_out = HeldOutLoss(self._held_out, self.packing, self._loader.base.model.layout)
        return Supervised(replace(self._loader.config, steps=self.steps), control, self.packing, self._rows, held_out)


class _HeldOutRows:
    def __init__(self, loader: _Loader) -> None:
        split_off = loader.training_rows()[1] if splits_off_held_out_rows(loader.config) else None
        sets = loader.held_out_sets(split_off)
        if not sets:
            raise UserError("No row of data.train is held out, so there is nothing to evaluate on. Set data.eval.")
        self._loader = loader
        self._loss = HeldOutLoss(sets, loader.packing(loader.config.sft.batch_size), loader.base.model.layout)

    def announce(self) -> None:
        self._loader.show_an_example()

    def evaluate(
        self, worker: Remote[Worker], loop: EventLoop, cleanup: ExitStack, step: int, checkpoint: epath.Path | None
    ) -> Evaluated:
        loop.run(worker.call(Worker.load_for_sampling, None, checkpoint, self._loss.packing.capacity))
        return loop.run(self._loss.run(worker, step))


def _check_batch_size(config: Config, folder: RunFolder) -> None:
    """The steps of a run by epochs follow from its batch size, which therefore has to stay."""
    before = folder.description["settings"] if folder.description else {}
    has_changed = before.get("sft.enabled") and before["sft.batch_size"] != config.sft.batch_size
    if has_changed and not config.steps and checkpoints.saved_steps(folder.path):
        raise UserError(
            f"{folder.path} has trained with sft.batch_size={before['sft.batch_size']}, so another size would not "
            "give the epochs asked for. Keep it, or say how long to train with `steps`."
        )


def _fingerprint(rows: LazyExamples, config: Config) -> str:
    """Identifies the training rows, and the settings that turn them into text."""
    keys = ("chat", "system_prompt", "prompt_template", "prefill", "template_args")
    rendering = [describe_setting(f"data.{key}", getattr(config.data, key)) for key in keys]
    parts = [rows.source.fingerprint, len(rows), rows.maker.marker.renderer.template_source, *rendering]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
