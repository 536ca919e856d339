"""Batches of demonstrations. The next is tokenised in a thread while the devices train on this one."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from jaxrl.config import Config
from jaxrl.data.supervised.types import Example
from jaxrl.errors import UserError
from jaxrl.learner.batches import PackBatch
from jaxrl.learner.examples import pack_examples
from jaxrl.learner.optimizer import learning_rate
from jaxrl.learner.packing import PackingSpec
from jaxrl.rollout.draws import Draws, problem_of
from jaxrl.runs.resume import Progress
from jaxrl.telemetry.alarms import NonFiniteWatch
from jaxrl.telemetry.example_records import step_records
from jaxrl.telemetry.metrics import Line, Metrics, Response, number
from jaxrl.trainer.run_control import RunControl
from jaxrl.trainer.sources.held_out_loss import HeldOutLoss
from jaxrl.trainer.sources.lazy_examples import LazyExamples
from jaxrl.trainer.sources.types import Evaluated, Source

log = logging.getLogger("jaxrl")


@dataclass(frozen=True)
class Drawn:
    """A step's rows, in the order of their draws."""

    examples: list[Example]  # with those that are dropped
    first_draw: int
    started_at: float
    ready_at: float

    @property
    def kept(self) -> list[Example]:
        return [example for example in self.examples if not example.dropped]

    def keeping(self, chosen: Iterable[Example]) -> "Drawn":
        if not isinstance(chosen, Iterable):
            raise UserError(f"update() takes a list of the examples from collect(); got {type(chosen).__name__}.")
        left_out = set(map(id, self.kept))
        for example in chosen:
            if id(example) not in left_out:
                raise UserError("update() takes the examples from the last collect(), each at most once.")
            left_out.remove(id(example))
        examples = [replace(each, dropped="filtered") if id(each) in left_out else each for each in self.examples]
        return replace(self, examples=examples)


@dataclass
class Supervised(Source[Drawn]):
    config: Config  # whose `steps` is not 0
    control: RunControl
    packing: PackingSpec
    rows: LazyExamples
    held_out: HeldOutLoss

    def __post_init__(self) -> None:
        self._non_finite = NonFiniteWatch()
        self._dropped: Counter[str] = Counter()  # by cause, since this process began
        self._next = self._start_tokenising(self.control.run.progress.draws.cursor)

    @property
    def has_held_out_sets(self) -> bool:
        return bool(self.held_out.sets)

    async def collect(self, step: int) -> Drawn:
        started_at = time.monotonic()
        first_draw = self.control.run.progress.draws.cursor
        examples = await self.control.unless_stopped(asyncio.wrap_future(self._next))
        if step < self.config.steps:
            self._next = self._start_tokenising(first_draw + len(examples))
        self._warn_of_drops(examples)
        return Drawn(examples, first_draw, started_at, ready_at=time.monotonic())

    def plan_batches(self, collected: Drawn, step: int) -> tuple[Sequence[PackBatch], Metrics]:
        rate = learning_rate(self.config.optimizer, step, self.config.steps)
        return [partial(pack_examples, collected.kept, self.packing, rate)], {}

    def records(self, collected: Drawn, step: int) -> list[Response]:
        return step_records(collected.examples, collected.first_draw, self.rows.maker.tokenizer, step)

    def progress_after(self, collected: Drawn, step: int, metrics: Metrics) -> Progress:
        kept = collected.kept
        cursor = collected.first_draw + len(collected.examples)
        seconds = time.monotonic() - collected.started_at
        own: Metrics = {
            "loss": metrics["loss"] if kept else None,
            "epoch": cursor / len(self.rows),
            "examples/trained": len(kept),
            "examples/dropped": len(collected.examples) - len(kept),
            "tokens/trained": sum(example.trained_tokens for example in kept),
            "time/data": collected.ready_at - collected.started_at,
            "time/step": seconds,
            "time/tokens_per_second": number(metrics, "tokens/packed") / seconds,
        }
        return Progress(step, Draws(cursor), metrics | own)

    def check_metrics(self, line: Line) -> None:
        self._non_finite.check(line)

    async def evaluate(self, step: int) -> Evaluated:
        return await self.control.unless_stopped(self.held_out.run(self.control.hosts.worker, step))

    def pass_rates(self, task: str) -> dict[int, float]:
        raise UserError("pass_rates() is for reinforcement learning; this run has sft.enabled.")

    def _start_tokenising(self, first_draw: int) -> Future[list[Example]]:
        config = self.config
        draws = range(first_draw, first_draw + self.packing.trajectories)
        return self.rows.start([problem_of(draw, len(self.rows), config.seed, config.data) for draw in draws])

    def _warn_of_drops(self, examples: list[Example]) -> None:
        """Warns of the 1st, the 10th and the 100th of each kind, and so on. `trajectories/` lists them all."""
        for example in examples:
            if not example.dropped:
                continue
            self._dropped[example.dropped] += 1
            count = self._dropped[example.dropped]
            if str(count).rstrip("0") == "1":
                reason = self.rows.maker.reasons[example.dropped]
                log.warning(f"Dropped {count:,} row(s) {reason} so far. The last: {example.error or example.place}")
