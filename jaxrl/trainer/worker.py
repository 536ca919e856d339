"""Everything that touches the devices. Every host has one `Worker`, and runs the same commands on it."""

from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxrl.config import Config
from jaxrl.data.text import text_of
from jaxrl.errors import UserError
from jaxrl.learner.auxiliary import AuxiliaryModels, weight_paths
from jaxrl.learner.learner import Learner
from jaxrl.learner.optimizer import TrainState
from jaxrl.learner.packing import Batch
from jaxrl.learner.state import describe_auxiliary, describe_frozen, describe_state
from jaxrl.models import weights
from jaxrl.models.source import Source
from jaxrl.models.transformer import Params, Transformer
from jaxrl.runs import checkpoints
from jaxrl.samplers.embedded.engine import Engine
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.telemetry.memory import MemoryMonitor
from jaxrl.telemetry.out_of_memory import explain_out_of_memory
from jaxrl.telemetry.profiles import Profiler
from jaxrl.trainer.base_model import BaseModel
from jaxrl.weights.publisher import Publisher


class Worker:
    """`cleanup` ends the telemetry, and turns running out of memory into advice."""

    def __init__(self, config: Config, base: BaseModel, cleanup: ExitStack) -> None:
        self.config, self.source, self.model, self._cleanup = config, base.source, base.model, cleanup
        self._run_dir, self._phase = checkpoints.absolute(config.run_dir), "initializing"
        self._publisher: Publisher | None = None
        cleanup.push(self._explain)
        if config.model.dtype == "float32" and self.model.layout.platform != "cpu":
            jax.config.update("jax_default_matmul_precision", "highest")  # the default rounds the operands

    def load_for_training(
        self, spec: SamplerSpec | None, capacity: int, start: epath.Path | None, resume: bool
    ) -> None:
        model, config = self.model, self.config
        if not (self._run_dir / "config.json").exists():
            raise UserError(
                f"run_dir {self._run_dir} is not the folder that host 0 writes. Use one that all hosts share."
            )
        self.monitor = self._cleanup.enter_context(MemoryMonitor(self._run_dir, config.telemetry.memory_period_ms))
        self.profiler = Profiler(self._run_dir, config.telemetry.profile_steps)
        self._cleanup.callback(self.profiler.stop)
        described, auxiliary = describe_state(model, config), AuxiliaryModels.of(model, config)

        def read(role: str, described: Params) -> Params:
            return self._read(described, getattr(auxiliary, role), Source(weight_paths(config)[role]))

        if start and resume:
            state = checkpoints.read_state(start, described)
        else:
            critic = described.critic and TrainState(
                read("critic", described.critic.params), weights.zeros(described.critic.adam)
            )
            state = TrainState(self._trained(start), weights.zeros(described.adam), critic)
        others = {role: read(role, own) for role, own in describe_auxiliary(model, config).items()}
        self._hold(spec, capacity, state, others)
        self.saver = checkpoints.Saver(self._run_dir, config.checkpoint)

    def load_for_sampling(self, spec: SamplerSpec | None, start: epath.Path | None) -> None:
        self._hold(spec, 0, TrainState(self._trained(start), None), {})

    def enter(self, step: int, phase: str) -> None:
        self._phase = phase
        self.monitor.enter(step, phase)
        self.saver.check()

    def embedded_engine(self) -> Engine:
        assert self._engine, "this run samples on a fleet"
        return self._engine

    def publish_to_store(self, url: str, version: str) -> Future[Any]:
        config = self.config
        self._publisher = self._publisher or Publisher(self.model, url, config.weights.full_every, config.hosts.timeout)
        blocks = self._publisher.copy(self.learner.policy)
        if config.sglang.colocate:
            self.learner.offload()  # first, so that a whole version means that every host has left the GPUs
        return self._publisher.write(blocks, version)

    def stage(self, mini_batch: Batch) -> None:
        self.learner.stage(mini_batch)

    def update(self) -> list[dict[str, Any]]:
        return self.learner.update()

    def start_profile(self, step: int) -> None:
        self.profiler.start(step)

    def stop_profile(self) -> None:
        self.profiler.stop()

    def memory_metrics(self) -> dict[str, Any]:
        return self.monitor.take_metrics()

    def wait_for_checkpoints(self) -> None:
        self.saver.wait()

    def save(self, step: int, record: dict[str, Any]) -> None:
        self.saver.save(step, checkpoints.items_of(self.learner.state), record)

    def _hold(self, spec: SamplerSpec | None, capacity: int, state: TrainState, others: dict[str, Params]) -> None:
        frozen = self._read(describe_frozen(self.model, self.config))
        self.learner = Learner(self.model, self.config, capacity, state, frozen, others)
        self._engine = Engine(self.model, spec, lambda: self.learner.policy, self._text_of) if spec else None

    @cached_property
    def _tokenizer(self) -> Any:
        return self.source.tokenizer()

    def _text_of(self, tokens: np.ndarray) -> str:
        return text_of(self._tokenizer, tokens)

    def _trained(self, checkpoint: epath.Path | None) -> Params:
        described = describe_state(self.model, self.config).params
        return checkpoints.read_params(checkpoint, described) if checkpoint else self._read(described)

    def _read(self, described: Params, model: Transformer | None = None, source: Source | None = None) -> Params:
        return weights.load(model or self.model, source or self.source, described, self.config.seed)

    def _explain(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error and (advice := explain_out_of_memory(error, self._phase, self.config)):
            raise UserError(advice) from error
