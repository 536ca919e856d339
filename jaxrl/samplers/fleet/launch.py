"""The command and environment of each server that jaxrl starts, and which GPUs are left to the trainer."""

import logging
import os
import shlex
import shutil
from dataclasses import dataclass

import pynvml

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.samplers.fleet.compilers import missing_compiler
from jaxrl.samplers.fleet.install import environment, installed_kind
from jaxrl.samplers.fleet.runners import RECORDING_RUNNER
from jaxrl_sglang import NARROW_ROUTES_VARIABLE, START_METHOD_VARIABLE
from jaxrl_sglang.serve import CPU_PLATFORM

log = logging.getLogger("jaxrl")

_CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
    "--disable-overlap-schedule --sleep-on-idle --max-running-requests 64"
)
_CPU_CACHE_TOKENS = 16384


def starts_servers(config: Config) -> bool:
    """Whether a run starts its own servers, having been given none."""
    return config.rollout.engine == "sglang" and not config.rollout.urls and not config.rollout.urls_file


def visible_gpus() -> list[str]:
    """This process's GPUs, as CUDA_VISIBLE_DEVICES names them, found without starting CUDA."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        return [gpu.strip() for gpu in listed.split(",") if gpu.strip() not in ("", "-1")]
    try:
        pynvml.nvmlInit()
        return [str(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


@dataclass(frozen=True)
class Launch:
    """How to start a run's servers on this machine."""

    config: Config
    python: str
    gpus: list[str]  # of all replicas; none on a CPU
    arguments: list[str]  # `sglang.args`, split

    @staticmethod
    def plan(config: Config, *, beside_trainer: bool) -> "Launch":
        """Chooses the servers' GPUs, and refuses settings that cannot start.

        Call it before JAX starts: it hides those GPUs from JAX, unless they are shared with the trainer.
        """
        sglang = config.sglang
        gpus = visible_gpus()
        if sglang.python and not shutil.which(sglang.python):
            raise UserError(f"sglang.python {sglang.python!r} is not a program.")
        if not sglang.python and not installed_kind():
            command = "jaxrl install-sglang" if gpus else "jaxrl install-sglang --cpu"
            raise UserError(f"SGLang is not installed. Run `{command}`, or set rollout.urls.")
        try:
            arguments = shlex.split(sglang.args)
        except ValueError as error:
            raise UserError(f"sglang.args: {error}.") from None
        if any(argument.startswith(("--api-key", "--admin-api-key")) for argument in arguments):
            raise UserError(
                "Settings are saved and logged, so keep keys out of sglang.args. Set JAXRL_SGLANG_ADMIN_KEY."
            )
        if not sglang.python and installed_kind() != "gpu":
            gpus = []
        needed = sglang.replicas * sglang.tensor
        trainer_needs_own = beside_trainer and not sglang.colocate
        demand = f"sglang.replicas x sglang.tensor is {needed} GPU(s)"
        if gpus and trainer_needs_own and len(gpus) <= needed:
            raise UserError(
                f"{demand}, and the trainer needs one more, but this machine has {len(gpus)}. "
                "Set sglang.colocate to share them."
            )
        if gpus and len(gpus) < needed:
            raise UserError(f"{demand}, but this machine has {len(gpus)}.")
        if gpus and beside_trainer and config.hosts.coordinator:
            raise UserError(
                "With several hosts, run `jaxrl fleet` on each node and set rollout.urls_file. "
                "On one node, clear hosts.coordinator."
            )
        python = sglang.python or str(environment() / "bin" / "python")
        if gpus and (missing := missing_compiler(_search_path(python))):
            if not sglang.python:
                raise UserError(missing)
            log.warning(missing)  # that program may bring its own, as a container does
        if gpus and trainer_needs_own:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[:-needed])
        return Launch(config, python, gpus[-needed:], arguments)

    def command(self, model: str, host: str, port: int, longest_sequence: int) -> list[str]:
        """A server's command line. It has no seed: servers that shared one would give the same samples."""
        config = self.config
        sglang = config.sglang
        flags = {"model-path": model, "host": host, "port": port, "dtype": config.model.dtype}
        flags |= {"tp-size": sglang.tensor, "ep-size": sglang.expert}
        if sglang.dummy_load:
            flags["load-format"] = "dummy"
        # With an all-to-all backend, SGLang chooses a runner to suit it, and those record their routes.
        if config.algorithm.routing_replay and not any(word.startswith("--moe-a2a") for word in self.arguments):
            flags["moe-runner-backend"] = RECORDING_RUNNER
        if not self.gpus:
            flags["max-total-tokens"] = max(_CPU_CACHE_TOKENS, 2 * longest_sequence)
        switches = {
            "skip-tokenizer-init": True,
            "enable-fp32-lm-head": config.model.dtype != "float32" and self.gpus,  # as the trainer's logits are
            "enable-return-routed-experts": config.algorithm.routing_replay,
            "enable-memory-saver": sglang.colocate and self.gpus,
        }
        return [
            *(self.python, "-m", "jaxrl_sglang.serve"),
            *(f"--{name}={value}" for name, value in flags.items()),
            *(f"--{name}" for name, on in switches.items() if on),
            *([] if self.gpus else _CPU_FLAGS.split()),
            *self.arguments,
        ]

    def environment(self, replica: int, rendezvous: str) -> dict[str, str]:
        """A server's environment variables. `rendezvous` is a file through which its ranks find each other."""
        tensor = self.config.sglang.tensor
        # Unless told, SGLang finds its address by way of a public one, and torch listens on every interface.
        required = {
            "SGLANG_HOST_IP": "127.0.0.1",
            NARROW_ROUTES_VARIABLE: "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{rendezvous}",
            "SGLANG_OPT_DEEPGEMM_HC_PRENORM": "0",  # or DeepSeek-V4 refuses new weights
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus[replica * tensor : (replica + 1) * tensor]),
            "PATH": _search_path(self.python),
        }
        # Otherwise glibc maps and faults in fresh memory for every chunk that is read from the store.
        defaults = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
        if not self.gpus:
            required |= {"SGLANG_PLATFORM": CPU_PLATFORM, "TORCHDYNAMO_DISABLE": "1"}
            # SGLang wants a list of cores for each rank, though this platform does not bind to them.
            required["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * tensor)
            defaults[START_METHOD_VARIABLE] = "fork"
            ranks = self.config.sglang.replicas * tensor
            if self.config.rollout.max_staleness:
                ranks *= 2  # half the cores are left to the trainer, which runs at the same time
            defaults["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks))
        return defaults | dict(os.environ) | required


def _search_path(python: str) -> str:
    """A server's PATH. It runs ninja, which lies beside its Python."""
    return os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", "")])
