"""One GRPO step as each trainer is asked for it: no KL, no rematerialisation, and every response trained on."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from benchmarks import models
from benchmarks.environments import ROOT
from benchmarks.harness import Bench, Result, Side, Variables
from benchmarks.table import spread


class Work(NamedTuple):
    name: str
    model: str
    data: str  # its questions are taken in order
    new_tokens: int
    dtype: str = "float32"
    prompts: int = 4
    samples: int = 8
    learning_rate: float = 1e-6
    turns: int = 1  # With more, the model has the tool `search`.
    on_gpu: bool = False


class Steps:
    """The timed steps of one side: all but the first."""

    def __init__(self, result: Result) -> None:
        self._steps = result["steps"][1:]
        self.peak_gib: float = result["peak_gib"]
        self.seconds = self.each("seconds")
        self.tokens = self.each("tokens/sampled")

    def each(self, key: str) -> list[float]:
        return [step[key] for step in self._steps]

    def __str__(self) -> str:
        return f"{spread(self.seconds, '.1f', ' s')}, {fmean(self.tokens):,.0f} new tokens, {self.peak_gib:.1f} GiB"


def gsm8k(bench: Bench, dtype: str) -> Work:
    if bench.smoke:
        return Work(f"GSM8K, {dtype}", **models.random_model(bench, models.TINY), new_tokens=16, dtype=dtype)
    return Work(f"GSM8K, {dtype}", models.smollm(bench), str(bench.options.gsm8k.resolve()), 64, dtype)


def settings(work: Work) -> dict[str, Any]:
    tools = {"tools": [f"{ROOT / 'benchmarks/peers/search.py'}:search"], "max_turns": work.turns}
    episode = {"rollout.episode": "tools", "rollout.episode_args": json.dumps(tools)} if work.turns > 1 else {}
    return episode | {
        "steps": 10**6,  # the last step would save a checkpoint, as no peer does
        "checkpoint.every": 0,
        "model.path": work.model,
        "model.dtype": work.dtype,
        "data.train": work.data,
        "data.eval": "",
        "data.shuffle": False,
        "reward.name": f"{ROOT / 'benchmarks/peers/reward.py'}:reward",
        "rollout.prompts_per_step": work.prompts,
        "rollout.samples_per_prompt": work.samples,
        "rollout.max_new_tokens": work.new_tokens,
        "algorithm.dynamic_sampling": False,
        "algorithm.overlong_buffer": 0,
        "optimizer.learning_rate": work.learning_rate,
        "memory.remat": "none",
        "telemetry.peak_tflops": 1,  # so that time/mfu is in TFLOP/s
    }


def ours(bench: Bench, work: Work, root: Path = ROOT) -> Side:
    """With the default sizes of batches and caches. `root` is the checkout to run."""
    return bench.trainer(f"jaxrl: {work.name}", settings(work), root=root)


def theirs(bench: Bench, work: Work, peer: str, variables: Variables = None) -> Side:
    module = f"benchmarks.peers.{peer}_grpo"
    arguments = {"work": work._asdict(), "steps": bench.steps + 1}
    return bench.function(f"{peer}: {work.name}", module, arguments, environment=peer, variables=variables)


def take_turns(bench: Bench, *sides: Side) -> list[Steps]:
    return [Steps(result) for result in bench.take_turns(sides, bench.steps + 1)]
