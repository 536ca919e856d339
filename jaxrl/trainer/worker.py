"""Everything that touches the devices. Every host has one `Worker`, and runs the same commands on it."""

import gc
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING

import jax
import numpy as np
from etils import epath

from jaxrl.config import Config
from jaxrl.data.text import text_of
from jaxrl.errors import UserError
from jaxrl.hosts.cluster import wait_for_all_hosts
from jaxrl.hosts.compiling import BackgroundCompiler
from jaxrl.learner.auxiliary import AuxiliaryModels, AuxiliaryParams, weight_paths
from jaxrl.learner.learner import Learner
from jaxrl.learner.loss import Metrics as UpdateSums
from jaxrl.learner.optimizer import TrainState
from jaxrl.learner.packing import Batch, PackingSpec
from jaxrl.learner.state import describe_auxiliary, describe_frozen, describe_state
from jaxrl.models import weights
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.kernel_checks import check_sampling_kernels, check_training_kernels
from jaxrl.models.transformer import Params
from jaxrl.planning.tracing import trace_train_step
from jaxrl.runs import checkpoints
from jaxrl.samplers.embedded.engine import Engine
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.telemetry.memory import PHASES, MemoryMonitor
from jaxrl.telemetry.out_of_memory import explain_out_of_memory
from jaxrl.telemetry.profiles import Profiler
from jaxrl.trainer.base_model import BaseModel
from jaxrl.trainer.reference import read_run_as_reference
from jaxrl.weights.publisher import Publisher
from jaxrl_sglang.store import Manifest

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase


class Worker:
    """One host's share of the weights, the embedded sampler and the checkpoints.

    `cleanup` frees the devices' memory, ends the telemetry, and turns running out of memory into advice.
    """

    def __init__(self, config: Config, base: BaseModel, cleanup: ExitStack) -> None:
        self.config = config
        self.pretrained = base.pretrained
        self.model = base.model
        self._cleanup = cleanup
        self._run_dir = checkpoints.absolute(config.run_dir)
        self._phase = "initializing"
        self._loaded: TrainState | None = None  # until the learner takes it
        self._publisher: Publisher | None = None
        self._engine: Engine | None = None
        self._evaluates_untrained = False
        self._untrained: Params = {}  # kept between the batches of a held-out loss
        cleanup.push(self._explain_out_of_memory)
        if config.model.dtype == "float32" and self.model.layout.platform != "cpu":
            self._set_matmul_precision("highest")  # the default rounds the operands
        self._compiler = BackgroundCompiler(self.model.layout.platform, spare_cores=1)
        cleanup.callback(self._compiler.close)

    def begin_training(self) -> None:
        """Starts the telemetry. Then comes `read_checkpoint` or `initialise`, and then `finish_loading`."""
        config = self.config
        if not (self._run_dir / "config.json").exists():
            raise UserError(
                f"run_dir {self._run_dir} is not the folder that host 0 writes. Use one that all hosts share."
            )
        check_training_kernels(self.model, *AuxiliaryModels.of(self.model, config))
        self.monitor = self._cleanup.enter_context(MemoryMonitor(self._run_dir, config.telemetry.memory_period_ms))
        self.profiler = Profiler(self._run_dir, config.telemetry.profile_steps)
        self._cleanup.callback(self.profiler.stop)
        wait_for_all_hosts("begin_training")

    def prepare_sampler(self, spec: SamplerSpec) -> None:
        """Tries the embedded sampler's kernels and starts to compile its programs, which need no weights."""
        check_sampling_kernels(self.model)
        if self._compiler.can_run_beside_devices:
            self._engine = self._new_engine(spec)
            self._engine.devices.start_compiling(self._compiler)

    def prepare_train_step(self, packing: PackingSpec) -> None:
        """Starts to compile the train step, so that it is ready when the first batch has been sampled."""
        trace = partial(trace_train_step, self.model, self.config, packing, step=self.learner.train_step)
        if self._compiler.can_run_beside_devices:
            self._compiler.compile(trace)
        else:
            self._compiler.lower(trace)

    def read_checkpoint(self, checkpoint: epath.Path) -> str:
        """Reads this host's shards of the state. Returns what is wrong with them, or ""."""

        def read() -> None:
            # Two states may not fit, and the errors of a failed read hold on to its arrays.
            self._loaded = None
            gc.collect()
            self._loaded = checkpoints.read_state(checkpoint, describe_state(self.model, self.config))

        cause = checkpoints.damage_found_by(read)
        wait_for_all_hosts("read_checkpoint")
        return cause

    def verify_checkpoint(self, checkpoint: epath.Path) -> str:
        """Compares the state that all hosts have read with its checksums. Returns what is wrong, or ""."""
        assert self._loaded
        return checkpoints.damage_found_by(partial(checkpoints.verify, checkpoint, checkpoints.items_of(self._loaded)))

    def initialise(self, start: epath.Path | None) -> None:
        """Makes a new run's state. The policy's weights come from the checkpoint `start`, or else the base model."""
        self._loaded = self._initial_state(start)
        wait_for_all_hosts("initialise")

    def finish_loading(self, spec: SamplerSpec | None, capacity: int, reference: epath.Path | None) -> None:
        """Loads the other models, and with `spec` builds the embedded sampler. `reference` is a run's checkpoint."""
        config = self.config
        state = self._loaded
        assert state
        self._loaded = None
        described = describe_auxiliary(self.model, config)
        auxiliary = {}
        if reference:
            auxiliary["reference"] = read_run_as_reference(reference, self.model, config, described.pop("reference"))
        auxiliary |= {role: self._read_auxiliary(role, params) for role, params in described.items()}
        self._build(spec, capacity, state, auxiliary)
        self.saver = checkpoints.Saver(self._run_dir, config.checkpoint)

    def load_for_sampling(self, spec: SamplerSpec | None, start: epath.Path | None, capacity: int = 0) -> None:
        """Loads only the policy: from the checkpoint `start`, or else from the base model."""
        if spec:
            check_sampling_kernels(self.model)
        elif capacity:  # A held-out loss runs on training's kernels.
            check_training_kernels(self.model)
        self._build(spec, capacity, TrainState(self._read_trained(start), None), {})

    def evaluate_untrained(self, enabled: bool) -> None:
        """While this is enabled, samplers and held-out losses get the base model's weights. Training is untouched."""
        self._evaluates_untrained = enabled
        self._untrained = {}

    def enter_phase(self, step: int, phase: str) -> None:
        """Tells the telemetry what comes next. Raises if a checkpoint has failed in the background."""
        self._phase = phase
        self.monitor.enter(step, phase)
        self.saver.check()

    def embedded_engine(self) -> Engine:
        assert self._engine, "this run samples on a fleet"
        return self._engine

    def publish_to_store(self, url: str, version: str) -> Future[Manifest]:
        """Copies the policy off the devices, and starts to write it to the weight store."""
        config = self.config
        if self._publisher is None:
            self._publisher = Publisher(self.model, url, config.weights.full_every, config.hosts.timeout)
        blocks = self._publisher.copy(self._policy())
        if config.sglang.colocate:
            self.learner.offload()  # first, so that a whole version means that every host has left the GPUs
        return self._publisher.write(blocks, version)

    def token_shards(self) -> list[int]:
        return self.model.layout.own_shards("tokens")

    def stage(self, own_part: Batch[np.ndarray]) -> None:
        self.learner.stage(own_part)

    def finish_staging(self) -> None:
        self.learner.finish_staging()

    def logprob_gaps(self, own_part: Batch[np.ndarray]) -> np.ndarray:
        return self.learner.logprob_gaps(own_part)

    def summed_losses(self, own_part: Batch[np.ndarray]) -> np.ndarray:
        if self._evaluates_untrained and not self._untrained:
            self._untrained = self._policy()
        return self.learner.summed_losses(own_part, self._untrained or self.learner.policy)

    def offload(self) -> None:
        self.learner.offload()

    def update(self) -> list[UpdateSums]:
        self._compiler.wait()
        return self.learner.update()

    def start_profile(self, step: int) -> None:
        self.profiler.start(step)

    def stop_profile(self) -> None:
        self.profiler.stop()

    def memory_metrics(self, phases: Collection[str] = PHASES) -> dict[str, int | str]:
        return self.monitor.take_metrics(phases)

    def save(self, step: int, record: Mapping[str, object]) -> None:
        self.saver.save(step, checkpoints.items_of(self.learner.state), record)

    def wait_for_checkpoints(self) -> None:
        self.saver.wait()

    def _set_matmul_precision(self, precision: str) -> None:
        """Sets JAX's default matmul precision for the whole process, until the run ends."""
        name = "jax_default_matmul_precision"
        self._cleanup.callback(jax.config.update, name, jax.config.values[name])
        jax.config.update(name, precision)

    def _build(self, spec: SamplerSpec | None, capacity: int, state: TrainState, auxiliary: AuxiliaryParams) -> None:
        frozen = self._read_base(describe_frozen(self.model, self.config))
        self.learner = Learner(self.model, self.config, capacity, state, frozen, auxiliary)
        self._cleanup.callback(self._free)
        if spec and not self._engine:
            self._engine = self._new_engine(spec)

    def _new_engine(self, spec: SamplerSpec) -> Engine:
        return Engine(self.model, spec, self._policy, self._text_of)

    def _policy(self) -> Params:
        """The weights to sample with, or to evaluate. Untrained ones are read anew, so that a sampler can drop them."""
        if not self._evaluates_untrained:
            return self.learner.policy
        untrained = self._read_trained(None)
        wait_for_all_hosts("read_untrained")
        return self.learner.policy | untrained

    def _free(self) -> None:
        """Frees the arrays for a later run in this process, even if a variable still holds this one."""
        if self._engine:
            self._engine.release()
        self._engine = None
        self._publisher = None
        self._untrained = {}
        del self.learner

    def _initial_state(self, start: epath.Path | None) -> TrainState:
        described = describe_state(self.model, self.config)
        critic = None
        if described.critic:
            critic_params = self._read_auxiliary("critic", described.critic.params)
            critic = TrainState(critic_params, weights.zeros(described.critic.adam))
        return TrainState(self._read_trained(start), weights.zeros(described.adam), critic)

    def _read_trained(self, checkpoint: epath.Path | None) -> Params:
        described = describe_state(self.model, self.config).params
        return checkpoints.read_params(checkpoint, described) if checkpoint else self._read_base(described)

    def _read_base(self, described: Params) -> Params:
        return weights.load(self.model, self.pretrained, described, self.config.seed)

    def _read_auxiliary(self, role: str, described: Params) -> Params:
        """Reads weights of the `critic`, the `reference` or the `teacher`."""
        model = getattr(AuxiliaryModels.of(self.model, self.config), role)
        path = weight_paths(self.config)[role]
        checkpoint = self.pretrained if path == self.config.model.path else HFCheckpoint(path)
        return weights.load(model, checkpoint, described, self.config.seed)

    @cached_property
    def _tokenizer(self) -> "PreTrainedTokenizerBase":
        """A tokenizer for stop strings. The base model's is in use by episodes, on another thread."""
        return self.pretrained.tokenizer()

    def _text_of(self, tokens: np.ndarray) -> str:
        return text_of(self._tokenizer, tokens)

    def _explain_out_of_memory(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error and (advice := explain_out_of_memory(error, self._phase, self.config)):
            raise UserError(advice) from error
