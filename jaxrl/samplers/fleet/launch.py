"""The command and environment of each server that jaxrl starts, and which GPUs are left to the trainer."""

import os
import shlex
import shutil
from dataclasses import dataclass

import pynvml

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.samplers.fleet.install import environment, installed_kind
from jaxrl_sglang import NARROW_ROUTES_VARIABLE
from jaxrl_sglang.serve import CPU_PLATFORM

_CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none "
    "--disable-overlap-schedule --sleep-on-idle --max-running-requests 64"
)
_CPU_CACHE_TOKENS = 16384


def starts_servers(config: Config) -> bool:
    return config.rollout.engine == "sglang" and not config.rollout.urls and not config.rollout.urls_file


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in listed.split(",") if gpu.strip() not in ("", "-1")]
    try:
        pynvml.nvmlInit()
        return [str(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


@dataclass(frozen=True)
class Launch:
    config: Config
    python: str
    gpus: list[str]  # of all replicas; none on a CPU
    arguments: list[str]

    @staticmethod
    def plan(config: Config, *, beside_trainer: bool) -> "Launch":
        """Refuses what cannot start. Call it before JAX starts: it keeps JAX off the servers' GPUs."""
        sglang, gpus = config.sglang, visible_gpus()
        if sglang.python and not shutil.which(sglang.python):
            raise UserError(f"sglang.python {sglang.python!r} is not a program.")
        if not sglang.python and not installed_kind():
            raise UserError(
                f"SGLang is not installed. Run `jaxrl install-sglang{' --cpu' * (not gpus)}`, or set rollout.urls."
            )
        try:
            arguments = shlex.split(sglang.args)
        except ValueError as error:
            raise UserError(f"sglang.args: {error}.") from None
        if any(argument.startswith(("--api-key", "--admin-api-key")) for argument in arguments):
            raise UserError(
                "Settings are saved and logged, so keep keys out of sglang.args. Set JAXRL_SGLANG_ADMIN_KEY."
            )
        gpus = gpus if sglang.python or installed_kind() == "gpu" else []
        needed, apart = sglang.replicas * sglang.tensor, beside_trainer and not sglang.colocate
        if gpus and len(gpus) < needed + apart:
            raise UserError(
                f"sglang.replicas x sglang.tensor is {needed} GPU(s){', and the trainer needs one more' * apart}, but "
                f"this machine has {len(gpus)}.{' Set sglang.colocate to share them.' * apart}"
            )
        if gpus and beside_trainer and config.hosts.coordinator:
            raise UserError(
                "With several hosts, run `jaxrl fleet` on each node and set rollout.urls_file. "
                "On one node, clear hosts.coordinator."
            )
        if gpus and apart:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[:-needed])
        return Launch(config, sglang.python or str(environment() / "bin" / "python"), gpus[-needed:], arguments)

    def command(self, model: str, host: str, port: int, longest_sequence: int) -> list[str]:
        """No seed is given: servers that shared one would give the same samples."""
        config, sglang = self.config, self.config.sglang
        flags = {"model-path": model, "host": host, "port": port, "dtype": config.model.dtype}
        flags |= {"tp-size": sglang.tensor, "ep-size": sglang.expert}
        if sglang.dummy_load:
            flags["load-format"] = "dummy"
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
        tensor = self.config.sglang.tensor
        # Unless told, SGLang finds its address by way of a public one, and torch listens on every interface.
        own = {
            "SGLANG_HOST_IP": "127.0.0.1",
            NARROW_ROUTES_VARIABLE: "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{rendezvous}",
            "SGLANG_OPT_DEEPGEMM_HC_PRENORM": "0",  # or DeepSeek-V4 refuses new weights
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus[replica * tensor : (replica + 1) * tensor]),
            "PATH": os.pathsep.join([os.path.dirname(self.python), os.environ.get("PATH", "")]),  # it runs ninja
        }
        # Otherwise glibc maps and faults in fresh memory for every chunk that is read from the store.
        defaults = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
        if not self.gpus:
            own |= {"SGLANG_PLATFORM": CPU_PLATFORM, "TORCHDYNAMO_DISABLE": "1"}
            # SGLang wants a list of cores for each rank, though this platform does not bind to them.
            own["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * tensor)
            ranks = self.config.sglang.replicas * tensor * (2 if self.config.rollout.max_staleness else 1)
            defaults["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks))
        return defaults | dict(os.environ) | own
