"""How near the quick estimate is to the TPU compiler, and a CPU plan to a real run. Needs no TPU.

JAX_PLATFORMS=cpu python benchmarks/studies/plan.py [--models FOLDER] [CASE ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from jaxrl.flags import load_config
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.planning.compiler import compiled_bytes
from jaxrl.planning.hardware import Hardware
from jaxrl.planning.search import Search
from jaxrl.telemetry.chips import GIB

HUB = {
    "qwen2.5-1.5b": "Qwen/Qwen2.5-1.5B",
    "qwen2.5-3b": "Qwen/Qwen2.5-3B",
    "qwen3-8b": "Qwen/Qwen3-8B-Base",
    "qwen3-30b-a3b": "Qwen/Qwen3-30B-A3B-Base",
    "r1-distill-qwen-1.5b": "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B",
}


class Case(NamedTuple):
    model: str
    hardware: str
    settings: str = ""  # changes to dapo:qwen3-8b
    phase: str = "actor_update"


SHORT = "memory.tokens_per_device=4096 rollout.max_new_tokens=3072"
LONG = "memory.tokens_per_device=16384 rollout.max_new_tokens=15360"
# The estimate's multiples come from the `tuned` cases. If you tune it on a `held` one, rename that and add another.
CASES = {
    "tuned-1": Case("qwen2.5-1.5b", "v6e-4", SHORT),
    "tuned-2": Case("qwen3-8b", "v6e-16"),
    "tuned-3": Case("qwen3-30b-a3b", "v5p-64", "mesh.expert=4 algorithm.routing_replay=true"),
    "tuned-4": Case("qwen2.5-3b", "v5p-8", "mesh.tensor=2 memory.remat=none"),
    "tuned-5": Case("qwen3-8b", "v5e-16", "model.lora_rank=32 memory.offload_frozen=true memory.remat=offload"),
    "tuned-6": Case("qwen2.5-1.5b", "v4-16", "mesh.context=4 memory.remat=attention memory.offload_optimizer=true"),
    "tuned-7": Case("qwen3-30b-a3b", "v6e-64", SHORT),
    "tuned-8": Case("qwen3-8b", "v6e-16", phase="rollout"),
    "tuned-9": Case("qwen3-8b", "v4-64", f"memory.offload_optimizer=true memory.remat=offload {LONG}"),
    "tuned-10": Case(
        "qwen2.5-3b", "v6e-8", "critic.enabled=true algorithm.advantage=gae kl.coef=0.01 kl.estimator=exact"
    ),
    "held-1": Case("r1-distill-qwen-1.5b", "v5e-8", LONG),
    "held-2": Case("qwen3-8b", "v5p-32", "mesh.tensor=4 memory.remat=attention"),
    "held-3": Case("qwen3-30b-a3b", "v6e-64", "mesh.expert=8 mesh.context=2 memory.tokens_per_device=4096"),
    "held-4": Case("qwen2.5-3b", "2xv6e-8", f"model.lora_rank=16 memory.remat=none {SHORT}"),
    "held-5": Case("qwen3-8b", "v5p-16", "mesh.tensor=2 kl.coef=0.01 kl.estimator=exact"),
    "held-6": Case("qwen2.5-1.5b", "v5p-8", f"model.dtype=float32 {SHORT}"),
    "held-7": Case("qwen2.5-3b", "v5e-16", f"critic.enabled=true algorithm.advantage=gae memory.remat=offload {LONG}"),
    "held-8": Case("qwen2.5-3b", "v5p-16", "rollout.shard_weights=false rollout.slots=512", "rollout"),
}
BRIEF = "steps=2 eval.max_problems=8 telemetry.memory_period_ms=10"
RUNS = {
    "cpu-tuned": f"{BRIEF} checkpoint.every=1",
    "cpu-held": f"{BRIEF} algorithm.dynamic_sampling=false memory.remat=full memory.tokens_per_device=512",
}


def flags(settings: str) -> list[str]:
    return [f"--config.{setting}" for setting in settings.split()]


def against_compiler(case: Case, models: Path | None, whole: bool) -> tuple[float, float]:
    path = str(models / case.model) if models else HUB[case.model]
    config = load_config("dapo:qwen3-8b", [f"--config.model.path={path}", *flags(case.settings)])
    arch, hardware, prompt = architecture_of(path), Hardware.named(case.hardware), config.data.max_prompt_tokens
    estimated = Search(config, arch, hardware, prompt).as_given().estimate.programs[case.phase]
    return estimated / GIB, compiled_bytes(config, arch, hardware, prompt, case.phase, whole=whole) / GIB


def against_run(settings: str) -> tuple[float, float]:
    """The measure is the system's own record of the training process's peak resident size."""
    jaxrl = [sys.executable, "-c", "import sys, jaxrl.cli; sys.exit(jaxrl.cli.main())"]
    with tempfile.TemporaryDirectory() as run_dir:
        arguments = ["--config=dapo", f"--config.run_dir={run_dir}", *flags(settings)]
        plan = json.loads(subprocess.check_output([*jaxrl, "plan", *arguments, "--hardware=cpu", "--json"]))
        _, status, usage = os.wait4(subprocess.Popen([*jaxrl, "train", *arguments]).pid, 0)
        if status or plan["flags"]:
            raise SystemExit("The run failed, or does not fit this machine as it is.")
        audit = subprocess.check_output([*jaxrl, "audit-memory", run_dir], text=True).splitlines()
    print(f"The audit of its trace has {len(audit) - 1} rows. The last: {audit[-1]}")
    return plan["peak_gib"], usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: {' '.join(CASES | RUNS)}")
    parser.add_argument("--models", type=Path, help="holds MODEL/config.json; default: fetch them from the hub")
    parser.add_argument("--whole", action="store_true", help="let each compile finish, which takes minutes")
    arguments, missed = parser.parse_args(), []
    for name in arguments.cases or CASES | RUNS:
        if name in RUNS:
            (ours, true), target = against_run(RUNS[name]), 0.2
        else:
            (ours, true), target = against_compiler(CASES[name], arguments.models, arguments.whole), 0.15
        print(f"{name}: {ours:.2f} GiB against {true:.2f} GiB, {ours / true - 1:+.1%}", flush=True)
        missed += [name] * (abs(ours / true - 1) > target)
    if missed:
        raise SystemExit(f"Over the target (15% of the compiler, 20% of a run): {', '.join(missed)}")


if __name__ == "__main__":
    main()
