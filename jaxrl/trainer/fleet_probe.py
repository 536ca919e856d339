"""Before a run trains on a fleet: do its servers compute the same model as the trainer?

Equal configs and weights do not settle that. SGLang reads some rotary settings in its own way, and a server's flags can
change its model. So each server continues a few prompts, and the trainer scores the tokens as it would in a step.
"""

import asyncio
import itertools
import logging
from collections import abc
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.config import Config
from jaxrl.data.types import Problem
from jaxrl.errors import UserError
from jaxrl.hosts.remote import Remote
from jaxrl.learner.host_rows import split_by_host
from jaxrl.learner.learner import LARGEST_GAP
from jaxrl.learner.packing import PackingSpec, pack
from jaxrl.models.transformer import Transformer
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.fleet.client import Fleet
from jaxrl.samplers.fleet.member import Member
from jaxrl.samplers.fleet.sampler import FleetSampler
from jaxrl.samplers.fleet.server import ServerFault, Unsuitable
from jaxrl.samplers.types import EpisodeFailed, Sequence
from jaxrl.trainer.worker import Worker

log = logging.getLogger("jaxrl")

Answer = tuple[Member, Sequence]

# Only these are decoded. The rest of a sequence is prompt, so even the longest costs a server about one prefill.
_SAMPLED_TOKENS = 128
# The run's longest sequence is divided by these. Slow rotary frequencies differ only over long distances.
_LENGTH_DIVISORS = (16, 4, 1)


@dataclass(frozen=True)
class Probe:
    """Compares each working server's log-probabilities with the trainer's."""

    config: Config
    model: Transformer
    worker: Remote[Worker]
    fleet: Fleet
    sampler: FleetSampler

    async def run(self, problems: abc.Sequence[Problem], packing: PackingSpec, step: int) -> None:
        """Publishes the weights of `step`, and raises `UserError` if a server then disagrees with the trainer."""
        if self.config.sglang.probe_tolerance == LARGEST_GAP or step >= self.config.steps:
            return
        await self.sampler.publish(step)
        await self.sampler.ready(step)
        samples = await self._sample(_prompts(problems, packing.longest_sequence))
        await self.sampler.release()
        gaps = await self._gaps([sequence for _, sequence in samples], packing)
        for (member, sequence), gap in zip(samples, gaps, strict=True):
            self._judge(member, sequence, gap)
        if samples:
            servers = len({member for member, _ in samples})
            log.info("Probed %d server(s): log-probabilities are within %.2g of the trainer's.", servers, max(gaps))
        if self.config.sglang.colocate:  # as `publish` left them, since it will not publish this step again
            await self.worker.call(Worker.offload)
            self.fleet.set_desired(version=self.fleet.desired.version, released=False)

    async def _sample(self, prompts: list[tuple[np.ndarray, int]]) -> list[Answer]:
        """Has every working server continue every prompt. If all of them fail, it waits for one and asks again.

        As in training, a server that is `sglang.silence` behind the first is not waited for.
        """
        members = self.fleet.members
        silence = self.config.sglang.silence
        for _ in range(1 + self.config.sglang.retries):
            await self.fleet.until(lambda: any(each.current for each in members.values()))
            with suppress(TimeoutError):
                await asyncio.wait_for(self.fleet.until(lambda: self.fleet.settled), silence)
            asked = [asyncio.create_task(self._sample_on(each, prompts)) for each in members.values() if each.current]
            if samples := list(itertools.chain(*await _timely_answers(asked, silence))):
                return samples
        return []

    async def _sample_on(self, member: Member, prompts: list[tuple[np.ndarray, int]]) -> list[Answer]:
        try:
            return [(member, await self.sampler.generate_on(member, prompt, count)) for prompt, count in prompts]
        except Unsuitable as fault:
            raise UserError(f"Cannot use the server {member.server.url}: {fault}.") from None
        except (ServerFault, EpisodeFailed) as fault:
            log.warning("Could not probe the server %s: %s.", member.server.url, fault)
            return []

    async def _gaps(self, sequences: list[Sequence], packing: PackingSpec) -> list[float]:
        """Each sequence's mean gap. They are packed as a step's are, so that they need no other shapes."""
        shards_of_hosts = await self.worker.gather(Worker.token_shards)
        gaps: list[float] = []
        for start in range(0, len(sequences), packing.trajectories):
            trajectories = [Trajectory((each,)) for each in sequences[start : start + packing.trajectories]]
            batch = await asyncio.to_thread(pack, trajectories, np.ones(len(trajectories)), packing)
            parts = await asyncio.to_thread(split_by_host, batch, shards_of_hosts, self.model.layout)
            means, *_ = await self.worker.scatter(Worker.logprob_gaps, parts)
            gaps += means[: len(trajectories)].tolist()
        return gaps

    def _judge(self, member: Member, sequence: Sequence, gap: float) -> None:
        allowed = tolerance(self.config, bool(self.model.arch.experts), member.description)
        if gap <= allowed:
            return
        start = len(sequence.prompt)
        raise UserError(
            f"Cannot use the server {member.server.url}: with the same weights, its log-probabilities differ from the "
            f"trainer's by {gap:.2g} on average at positions {start} to {start + len(sequence.response) - 1}, and "
            f"{allowed:g} is allowed. Check its rotary settings, and any flag that changes its model or its precision. "
            "To train all the same, raise sglang.probe_tolerance."
        )


def tolerance(config: Config, has_experts: bool, server: dict[str, Any]) -> float:
    """The largest mean gap that rounding explains. `server` is its answer to /jaxrl/describe."""
    if config.sglang.probe_tolerance is not None:
        return config.sglang.probe_tolerance
    # An older plugin does not name its cache's type. A mixture of experts may choose others on each side, and
    # DeepSeek-V4's cache is always quantised on a GPU.
    plain_cache = server.get("cache_dtype", "auto") in ("auto", "bf16", "bfloat16")
    if has_experts or not plain_cache:
        return 0.25
    exact = config.model.dtype == server.get("dtype") == "float32" and server.get("cache_dtype") == "auto"
    return 0.01 if exact else 0.1


async def _timely_answers(asked: list[asyncio.Task[list[Answer]]], seconds: float) -> list[list[Answer]]:
    """The results that come within `seconds` of the first that is not empty. The other tasks are cancelled."""
    waiting = set(asked)
    try:
        while waiting and not any(task.done() and task.result() for task in asked):
            _, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        if waiting:
            _, waiting = await asyncio.wait(waiting, timeout=seconds)
        if waiting:
            log.warning("%d server(s) did not answer the probe in time (sglang.silence).", len(waiting))
        return [task.result() for task in asked if task.done()]
    finally:
        for task in waiting:
            task.cancel()


def _prompts(problems: abc.Sequence[Problem], longest: int) -> list[tuple[np.ndarray, int]]:
    """Prompts, and how many tokens to add to each. They are the run's own text: random tokens magnify rounding."""
    text: list[int] = []
    for i in itertools.cycle(range(len(problems))):
        text += problems[i].tokens.tolist()
        if len(text) >= longest:
            break
    count = min(_SAMPLED_TOKENS, longest - max(1, longest // 4))
    lengths = {max(1, (longest - count) // divisor) for divisor in _LENGTH_DIVISORS}
    return [(np.array(text[:length], np.int32), count) for length in sorted(lengths)]
