"""Eight episodes of four turns on a tiny model. Each makes one slow tool call, at a random turn."""

import asyncio
import time
from collections.abc import Iterator
from statistics import fmean

from benchmarks import models
from benchmarks.harness import Bench
from benchmarks.table import Line, spread

EPISODES = 8
TURNS = 4
TOOL_SECONDS = 3
TARGET = 5  # seconds; a sampler that waits for every episode takes TURNS x TOOL_SECONDS


def row(bench: Bench) -> Iterator[Line]:
    arguments = {"model": models.random_model(bench, models.TINY)["model"], "repeats": bench.steps}
    seconds = bench.call("episodes with slow tools", __name__, arguments)["seconds"]
    work = f"{EPISODES} episodes of {TURNS} turns, each with one {TOOL_SECONDS} s tool call"
    yield Line(work, spread(seconds, ".2f", " s"), target=f"under {TARGET} s", met=fmean(seconds) < TARGET)


def measure(model: str, repeats: int) -> dict[str, list[float]]:
    import numpy as np

    from jaxrl.config import Config
    from jaxrl.hosts.remote import Remote
    from jaxrl.models import weights
    from jaxrl.models.checkpoints.reader import architecture_of
    from jaxrl.planning.sampler_size import sampler_spec
    from jaxrl.planning.shapes import build_model
    from jaxrl.samplers.embedded.engine import Engine
    from jaxrl.samplers.embedded.sampler import EmbeddedSampler
    from jaxrl.samplers.types import Sampling

    built = build_model(Config(), architecture_of(model))
    params = weights.random(weights.describe(built, list(built.weights)))
    spec = sampler_spec(Config(), built, longest_sequence=256, stop_tokens=())
    sampler = EmbeddedSampler(Remote.local(Engine(built, spec, lambda: params, str)), spec)

    async def episode(number: int, slow_turn: int) -> None:
        tokens = np.arange(number, number + 8, dtype=np.int32)
        for turn in range(TURNS):
            sequence = await sampler.generate(tokens, Sampling(32), (number, turn))
            await asyncio.sleep(TOOL_SECONDS if turn == slow_turn else 0)
            tokens = np.concatenate([tokens, sequence.response, tokens[:4]])

    async def timed(seed: int) -> float:
        await sampler.publish(0)
        slow_turns = np.random.default_rng(seed).permutation(EPISODES) % TURNS
        started = time.perf_counter()
        await asyncio.gather(*(episode(number, turn) for number, turn in enumerate(slow_turns)))
        return time.perf_counter() - started

    return {"seconds": [asyncio.run(timed(seed)) for seed in range(repeats)]}
