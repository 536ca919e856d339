"""Seconds of host work in one step, once the tokens exist: episodes, text, the `math` reward, packing and logs.

The tokenizer is SmolLM2's. Every response arrives at once, so none of this hides behind sampling as it does in a run.
"""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from benchmarks import turns
from jaxrl.config import Config, DataConfig
from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.types import Problem
from jaxrl.learner.batches import make_batches
from jaxrl.models.checkpoints.files import small_files
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.planning import shapes
from jaxrl.rewards.scoring import Scorer
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.collection import Rounds
from jaxrl.rollout.groups import GroupRunner, TaskRunners
from jaxrl.rollout.mixture import Mixture
from jaxrl.runs.resume import Progress
from jaxrl.runs.run import Run, Wording
from jaxrl.runs.run_folder import RunFolder
from jaxrl.samplers.types import Sampler, Sampling, Sequence
from jaxrl.telemetry import summaries
from jaxrl.telemetry.utilization import seconds_at_peak

SAMPLES, LONGEST_PROMPT = 8, 256
SENTENCES = (
    "Let me write the condition as $x^2 - {0}x + {1} = 0$, so that the roots add up to {0}. ",
    "Wait, that cannot be right, because {0} does not divide {1}. Let me check the previous step again.\n\n",
    "Substituting gives\n\\[\n\\frac{{{0}}}{{{1}}} + \\sqrt{{{2}}} \\le \\sum_{{k=1}}^{{n}} a_k.\n\\]\n",
    "Since the triangle is isosceles, the angle at the base is {0}° and its area is ≈ {1}.{2}. ",
    "Alternatively, we can count the arrangements in which no two of the chosen points are adjacent. ",
    'So the "remaining" case needs n ≡ {0} (mod {1}), and therefore the smallest candidate is {2}.\n\n',
)
# As in MATH, about two labels in three are whole numbers.
ANSWERS = ("{0}", "{0}", "{0}", "{0}", "\\frac{{{0}}}{{{1}}}", "{0}\\sqrt{{{1}}}")
# What the devices would send back.
UPDATE = dict.fromkeys(("loss", "grad_norm", "tokens", "entropy", "clipped", "gap", "max_gap"), np.float32(1))


def measure(prompts: int, length: int, steps: int) -> None:
    config = Config()
    with (
        closing(Scorer(config.reward)) as scorer,
        tempfile.TemporaryDirectory() as folder,
        Run(RunFolder(folder), config, Progress(), Wording("", "", lambda _: "")) as run,
    ):
        bench = Bench(scorer, run, length)
        for _ in range(steps):
            parts = bench.step(prompts)
            total = sum(parts.values())
            turns.end_step(parts | {"total": total, "in_the_loop": total - parts["rest_of_the_logs"]})


class Replay(Sampler):
    """Hands out responses that were made beforehand, by draw and sample."""

    def __init__(self, responses: list[list[Sequence]]) -> None:
        self._responses = responses

    async def publish(self, version: int) -> None:
        return

    async def generate(self, prompt: np.ndarray, sampling: Sampling, key: tuple[int, ...]) -> Sequence:
        return self._responses[key[2]][key[3]]


class Bench:
    clock = staticmethod(time.perf_counter)

    def __init__(self, scorer: Scorer, run: Run[Progress], length: int) -> None:
        self.scorer, self.run, self.length, self.rng = scorer, run, length, np.random.default_rng(0)
        self.config = config = Config()
        config.rollout.samples_per_prompt, config.rollout.max_new_tokens = SAMPLES, length
        config.data.shuffle, config.telemetry.peak_tflops = False, 1.0
        self.tokenizer = AutoTokenizer.from_pretrained(small_files(config.model.path))
        self.model = shapes.build_model(config, architecture_of(config.model.path))
        lines = (self.rng.choice(SENTENCES).format(*self.rng.integers(2, 999, 3)) for _ in range(length // 2))
        self.reasoning = np.array([token for line in lines for token in self.encode(line)], np.int32)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def excerpt(self, length: int) -> np.ndarray:
        start = self.rng.integers(len(self.reasoning) - length)
        return self.reasoning[start : start + length]

    def draw(self, index: int) -> tuple[Problem, list[Sequence]]:
        """Every other response is right, and each wrong one is wrong in its own way."""
        form = self.rng.choice(ANSWERS)
        label, *wrong = (form.format(self.rng.integers(2, 10_000), self.rng.integers(2, 30)) for _ in range(SAMPLES))
        prompt, made = self.excerpt(self.rng.integers(50, LONGEST_PROMPT)), []
        for answer in (wrong[i // 2] if i % 2 else label for i in range(SAMPLES)):
            end = [*self.encode(f"\n\nThe final answer is $\\boxed{{{answer}}}$."), self.tokenizer.eos_token_id]
            tokens = np.concatenate([self.excerpt(self.length - len(end)), end], dtype=np.int32)
            logprobs, versions = np.full(self.length, -1, np.float32), np.zeros_like(tokens)
            made.append(Sequence(prompt, tokens, logprobs, np.ones(self.length, bool), versions, "stop"))
        return Problem(index, prompt, label, {}), made

    def step(self, prompts: int) -> dict[str, float]:
        """The calls of `Trainer.collect` and `Trainer.update`, without those that go to the devices."""
        config, seconds = self.config, {}
        config.rollout.prompts_per_step = prompts
        problems, responses = zip(*map(self.draw, range(prompts)), strict=True)
        sampler, sampling = Replay(list(responses)), Sampling(self.length)
        chat = Chat(self.tokenizer, PromptRenderer(DataConfig(chat=False), self.tokenizer))
        runner = GroupRunner(sampler, self.scorer, chat, sampling, SAMPLES, concurrency=config.reward.concurrency)
        spec = shapes.packing_spec(config, self.model, LONGEST_PROMPT)
        make_batches([], 1, config, spec)  # a run compiles the advantages once

        @contextmanager
        def timed(name: str) -> Iterator[None]:
            started = self.clock()
            yield
            seconds[name] = self.clock() - started

        async def run() -> dict[str, Any]:
            with timed("text_and_rewards"):
                groups = await Rounds(
                    TaskRunners(sampler, {"": runner}), Mixture({"": problems}, config), config
                ).collect(1)
            with timed("packing"):
                batches, _ = make_batches(groups.kept, 1, config, spec)
            with timed("metrics"):
                self.run.log_responses(1, partial(summaries.step_records, groups, self.tokenizer, 1))
                at_peak = seconds_at_peak(self.model, batches, peak_tflops=config.telemetry.peak_tflops)
                metrics = summaries.update_metrics(batches, [UPDATE]) | summaries.collection_metrics(groups, 1)
                self.run.log(metrics | {"time/mfu": at_peak})
                del batches
            with timed("rest_of_the_logs"):  # A run goes on to its next step meanwhile.
                self.run.wait_for_logs()
            return metrics

        metrics = asyncio.run(run())
        if metrics["tokens/packed"] < prompts * SAMPLES * self.length or abs(metrics["reward/accuracy"] - 0.5) > 0.01:
            raise RuntimeError(f"The step left out some of its work: {metrics}")
        return seconds
