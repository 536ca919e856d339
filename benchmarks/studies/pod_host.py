"""Simulates host 0 of a 64-host pod in one update phase, and compares its time with the step that the planner predicts.

    python -m benchmarks.studies.pod_host dapo:qwen3-8b --hardware v6e-256 [--config.KEY=VALUE ...]

Host 0 runs the trainer's own code on a whole batch of the longest responses: it packs, cuts, encrypts and sends the
rows over loopback, and computes the step's metrics. The other hosts are threads of a second process. They receive their
rows, and sleep for as long as the planner says that their devices would compute. Only the model's config.json is read.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import sys
import threading
import time
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

from benchmarks.host import UPDATE
from jaxrl.config import Config, HostsConfig
from jaxrl.data.types import Problem
from jaxrl.flags import load_config
from jaxrl.hosts import channel, links
from jaxrl.hosts.commands import Hosts
from jaxrl.learner.batches import plan_batches
from jaxrl.learner.packing import PackingSpec
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.models.transformer import Transformer
from jaxrl.planning.hardware import Hardware
from jaxrl.planning.search import Search
from jaxrl.rewards.types import Score
from jaxrl.rollout.collection import Collection
from jaxrl.rollout.types import Attempt, Group, Trajectory
from jaxrl.samplers.types import Sequence
from jaxrl.telemetry import summaries
from jaxrl.trainer.staging import stage_batches
from jaxrl.trainer.worker import Worker

HOSTS = 64
PROMPT_TOKENS = 200
FORWARD_SHARE = 1 / 4  # of an update with full rematerialisation
OTHER_COMMANDS = 12  # in a step: its phases, the profiler, the update and the memory metrics


class SleepingLearner:
    """Takes as long as the devices would for the old log-probabilities, which the first mini-batch does not need."""

    def __init__(self, seconds: float) -> None:
        self._seconds = itertools.chain([0.0], itertools.repeat(seconds))
        self._busy_until = 0.0

    def stage(self, _part: object) -> None:
        self.finish_staging()
        self._busy_until = time.monotonic() + next(self._seconds)

    def finish_staging(self) -> None:
        time.sleep(max(0.0, self._busy_until - time.monotonic()))


def make_host(index: int, store: MutableMapping[str, str], forward_seconds: float) -> Hosts:
    """A host with real links, in a cluster that is only a shared dict."""

    def wait_for(key: str, _milliseconds: int) -> str:
        while key not in store:
            time.sleep(0.05)
        return store[key]

    client = SimpleNamespace(key_value_set=store.__setitem__, blocking_key_value_get=wait_for)
    cluster = SimpleNamespace(process_id=index, coordinator_address="127.0.0.1:0", client=client)
    worker = SimpleNamespace(learner=SleepingLearner(forward_seconds))
    with (
        mock.patch.object(jax, "process_count", lambda: HOSTS),
        mock.patch.object(links, "global_state", cluster),
        mock.patch.multiple(channel, global_state=cluster, _run_numbers=iter([0])),
    ):
        host = Hosts(lambda: worker, HostsConfig())
        host._links.__enter__()
    return host


def follow(store: MutableMapping[str, str], forward_seconds: float) -> None:
    hosts = [make_host(index, store, forward_seconds) for index in range(1, HOSTS)]
    for host in hosts:
        threading.Thread(target=host._follow, daemon=True).start()
    threading.Event().wait()


def make_groups(config: Config, packing: PackingSpec) -> list[Group]:
    """All responses are views of the same arrays, so that a whole batch with routes fits in a small machine."""
    random = np.random.default_rng(0)
    length = config.rollout.max_new_tokens
    tokens = random.integers(packing.vocab, size=length, dtype=np.int32)
    routes = None
    if packing.replay:
        layers, top_k, experts = packing.replay
        routes = random.integers(experts, size=(PROMPT_TOKENS + length - 1, layers, top_k), dtype=np.uint8)
    per_token = (np.zeros(length, np.float32), np.ones(length, bool), np.zeros(length, np.int32))
    groups = []
    for draw in range(config.rollout.prompts_per_step):
        prompt = random.integers(packing.vocab, size=PROMPT_TOKENS, dtype=np.int32)
        trajectory = Trajectory((Sequence(prompt, tokens, *per_token, "stop", routes),))
        scores = [Score(sample % 2, bool(sample % 2), {}) for sample in range(config.rollout.samples_per_prompt)]
        attempts = tuple(Attempt(trajectory, "", score) for score in scores)
        groups.append(Group(draw, Problem(draw, prompt, "", {}), attempts))
    return groups


async def run_step(leader: Hosts, config: Config, model: Transformer, packing: PackingSpec) -> dict[str, dict]:
    """Returns the wall and the CPU seconds of each part. Those of CPU are of all host 0's threads together."""
    seconds = {}

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        wall = time.perf_counter()
        cpu = time.process_time()
        yield
        seconds[name] = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}

    groups = make_groups(config, packing)
    shards = np.array_split(np.arange(model.layout.shards("tokens")), HOSTS)
    plan_batches([], 1, config, packing)  # a run compiles the advantages once
    await leader.worker.call(Worker.finish_staging)  # The hosts have started.
    with timed("commands"):
        for _ in range(OTHER_COMMANDS):
            await leader.worker.call(Worker.finish_staging)
    with timed("advantages"):
        packers, _ = plan_batches(groups, 1, config, packing)
    with timed("rows"):
        batches = await stage_batches(packers, leader.worker, [own.tolist() for own in shards], model.layout)
    with timed("metrics"):
        summaries.update_metrics(batches, [UPDATE])
        summaries.collection_metrics(Collection(kept=groups), 1)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--hardware", required=True, help="256 chips, such as v6e-256 or v5p-512")
    overrides = [word for word in sys.argv[1:] if word.startswith("--config.")]
    options = parser.parse_args([word for word in sys.argv[1:] if word not in overrides])
    config = load_config(options.recipe, overrides)
    hardware = Hardware.named(options.hardware)
    search = Search(config, architecture_of(config.model.path), hardware, config.data.max_prompt_tokens)
    model, packing = search._place(config)
    update_seconds = search.as_given().seconds
    updates = config.algorithm.mini_batches
    forward_seconds = FORWARD_SHARE * update_seconds

    processes = multiprocessing.get_context("spawn")
    with processes.Manager() as manager:
        store = manager.dict()
        others = processes.Process(target=follow, args=(store, forward_seconds), daemon=True)
        others.start()
        leader = make_host(0, store, forward_seconds)
        seconds = asyncio.run(run_step(leader, config, model, packing))
        leader._links.__exit__(None, None, None)
        others.kill()

    device_seconds = (updates - 1) * forward_seconds
    planned = updates * update_seconds
    waited = sum(part["wall"] for part in seconds.values()) - device_seconds
    result = {
        "planned_seconds": planned,
        "sent_gb": leader._links.channel.sent_bytes / 1e9,
        "devices_waited_seconds": waited,
        "devices_waited_share": waited / planned,
        "cpu_seconds": sum(part["cpu"] for part in seconds.values()),
        "forward_passes_seconds": device_seconds,
        "parts": seconds,
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
