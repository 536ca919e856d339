"""Peak memory and time per token as a trace grows: Delethink at a fixed chunk size, beside plain sampling.

python benchmarks/studies/delethink.py [--chunks 2 8 32] [--context 256] [--carry 128] [--traces 8] [--train]

A small random model with no stop token runs the real episodes on the embedded sampler. Each case has a process of its
own. On a CPU, memory is the process's resident peak while it samples, compiling excluded where Linux allows.
"""

import argparse
import asyncio
import contextlib
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

from jaxrl.config import AlgorithmConfig, Config, DelethinkConfig, RolloutConfig
from jaxrl.data.types import Problem
from jaxrl.hosts.remote import Remote
from jaxrl.learner.learner import Learner
from jaxrl.learner.optimizer import TrainState
from jaxrl.learner.packing import pack
from jaxrl.learner.state import describe_state
from jaxrl.models import weights
from jaxrl.models.families import read_architecture
from jaxrl.models.transformer import Params, Transformer
from jaxrl.planning import shapes
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.episodes import episode_kind
from jaxrl.rollout.limits import limits
from jaxrl.rollout.turns import Turns
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.embedded.engine import Engine
from jaxrl.samplers.embedded.sampler import EmbeddedSampler
from jaxrl.samplers.types import Sampling

MODEL = {
    "model_type": "qwen2",
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2**20,
}
PROMPT, TARGET, MIB = 16, 1.2, 2**20
LEAST_SECONDS = 3.0  # a short case is repeated


def configure(arguments: argparse.Namespace, episode: str, chunks: int) -> Config:
    context, carry = arguments.context, arguments.carry
    new = context if episode == "delethink" else context + (chunks - 1) * (context - carry)
    return Config(
        rollout=RolloutConfig(
            episode=episode, prompts_per_step=1, samples_per_prompt=arguments.traces, max_new_tokens=new
        ),
        delethink=DelethinkConfig(chunks, keep_head=carry // 40, keep_tail=carry - carry // 40),
        algorithm=AlgorithmConfig(reduction="trajectory_mean"),
    )


def peak_mib() -> float:
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / MIB
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MIB


def forget_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


async def sample(model: Transformer, config: Config, params: Params) -> tuple[list[Trajectory], dict[str, float]]:
    run_limits = limits(config, PROMPT)
    spec = sampler_spec(config, model, run_limits.sequence, stop_tokens=())
    episode = episode_kind(config).load()
    problem = Problem(0, np.arange(PROMPT, dtype=np.int32), "", {})
    sampler = EmbeddedSampler(Remote.local(Engine(model, spec, lambda: params, str)), spec)
    await sampler.publish(0)
    forget_peak()
    times: list[float] = []
    while sum(times) < LEAST_SECONDS:
        sampling, started = Sampling(config.rollout.max_new_tokens), time.perf_counter()
        turns = [Turns(sampler, sampling, (len(times), i), Chat(None, None)) for i in range(spec.slots)]
        made = await asyncio.gather(*(episode(each, problem) for each in turns))
        times.append(time.perf_counter() - started)
    return made, {
        "tokens": made[0].length,
        "peak MiB": peak_mib(),
        "us/token": 1e6 * float(np.median(times)) / sum(trace.length for trace in made),
    }


def train(model: Transformer, config: Config, params: Params, made: list[Trajectory]) -> dict[str, float]:
    spec, adam = shapes.packing_spec(config, model, PROMPT), weights.zeros(describe_state(model, config).adam)
    learner = Learner(model, config, spec.capacity, TrainState(params, adam), {}, {})
    for traces in ([], made):  # the first compiles
        forget_peak()
        started = time.perf_counter()
        learner.stage(pack(traces, np.ones(len(traces)), spec))
        learner.update()
    seconds = time.perf_counter() - started
    return {"update peak MiB": peak_mib(), "update us/token": 1e6 * seconds / sum(trace.length for trace in made)}


def measure(arguments: argparse.Namespace, episode: str, chunks: int) -> dict[str, float]:
    config = configure(arguments, episode, chunks)
    model = shapes.build_model(config, read_architecture(MODEL), jax.devices()[:1])
    params = weights.random(describe_state(model, config).params)
    made, figures = asyncio.run(sample(model, config, params))
    return figures | (train(model, config, params, made) if arguments.train else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chunks", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--context", type=int, default=256, help="tokens of carry and chunk")
    parser.add_argument("--carry", type=int, default=128, help="half of the context, as published")
    parser.add_argument("--traces", type=int, default=8, help="sampled at once")
    parser.add_argument("--episodes", nargs="+", default=["delethink", "single_turn"])
    parser.add_argument("--train", action="store_true", help="also measure one update on the traces")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure(arguments, *arguments.episodes, *arguments.chunks)))
        return

    missed = []
    for episode in arguments.episodes:
        rows = []
        for chunks in arguments.chunks:
            command = [sys.executable, *sys.argv, "--child", f"--episodes={episode}", f"--chunks={chunks}"]
            rows.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))
            figures = ", ".join(f"{value:,.0f} {name}" for name, value in rows[-1].items())
            print(f"{episode}, as long as {chunks} chunks: {figures}", flush=True)
        for name in filter(lambda name: name.endswith(("MiB", "/token")), rows[0]):
            ratio = max(row[name] for row in rows) / min(row[name] for row in rows)
            print(f"{episode}, largest over smallest {name}: {ratio:.2f}")
            missed += [name] * (episode == "delethink" and not name.startswith("update") and ratio > TARGET)
    if missed:
        raise SystemExit(f"Delethink's sampling is not within {TARGET - 1:.0%} in: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
