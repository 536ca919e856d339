"""APPO on DemonAttack against Sample Factory's, with the published network, latency, rollout and mini-batch.

Both sides step jaxrl's `Game`, in float32. An iteration is 4 mini-batches from 64 games. Memory is the peak, polled
each second, of the proportional set sizes of all of a side's processes.
"""

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from statistics import fmean
from typing import Any

import psutil

from benchmarks.harness import PLAIN_ALLOCATOR, Bench, Result
from benchmarks.table import Line, ratio, spread

TARGETS = {"asynchronous": 1.5, "serial": 1.0}


def row(bench: Bench) -> Iterator[Line]:
    size = {"games": 64, "rollout": 64, "batch_size": 1024, "mini_batches": 4}
    work = {"games": 4, "rollout": 8, "batch_size": 16, "mini_batches": 2} if bench.smoke else size
    work["iterations"] = bench.steps + 2
    ours = bench.call("jaxrl: Atari", __name__, work, variables=PLAIN_ALLOCATOR)
    for mode, target in TARGETS.items():
        goal = f"{target:g}x, in no more memory"
        line = Line(f"APPO, against {mode} Sample Factory", _describe(ours), target=goal)
        if bench.peers:
            peer, arguments = "benchmarks.peers.sample_factory_appo", work | {"serial": mode == "serial"}
            theirs = bench.call(f"Sample Factory: {mode}", peer, arguments, environment="sample-factory")
            speed, text = ratio(ours["frames_per_second"], theirs["frames_per_second"])
            met = speed >= target and ours["all_gib"] <= theirs["all_gib"]
            line = line._replace(against=_describe(theirs), ratio=text, met=met)
        yield line
    share = fmean(ours["latency_share"])
    yield Line(
        "The latency layer", "", "bare emulation", spread(ours["latency_share"], ".1%"), "under 10%", share < 0.1
    )


def _describe(result: Result) -> str:
    return f"{spread(result['frames_per_second'], ',.0f', ' frames/s')}, {result['all_gib']:.1f} GiB"


def watch_memory() -> Callable[[], float]:
    """Returns a function that gives the peak so far, in GiB."""
    own, peaks = psutil.Process(), [0]

    def poll() -> None:
        while True:
            with suppress(psutil.Error):
                peaks.append(sum(each.memory_full_info().pss for each in (own, *own.children(recursive=True))))
            time.sleep(1)

    threading.Thread(target=poll, daemon=True).start()
    return lambda: max(peaks) / 2**30


def measure(games: int, rollout: int, batch_size: int, mini_batches: int, iterations: int) -> dict[str, Any]:
    from jaxrl.control.commands import train
    from jaxrl.flags import load_config

    peak, config = watch_memory(), load_config("appo_latency:published")
    ends: list[float] = []  # by the wall clock, as the peer's are
    config.env.count, config.eval.games = games, 0
    config.appo.rollout, config.appo.batch_size, config.appo.mini_batches = rollout, batch_size, mini_batches
    config.steps = iterations * config.appo.decisions
    with tempfile.TemporaryDirectory() as config.run_dir:
        logging.getLogger("jaxrl").setLevel(logging.INFO)
        logging.getLogger("jaxrl").addFilter(
            lambda record: record.msg.startswith("Step") and ends.append(record.created)
        )
        train(config)
    speeds = [4 * config.appo.decisions / (end - start) for start, end in pairwise(ends)]
    return {"frames_per_second": speeds, "all_gib": peak(), "latency_share": [_latency_share() for _ in range(3)]}


def _latency_share(decisions: int = 500) -> float:
    from jaxrl.appo_config import EnvConfig, LatencyConfig
    from jaxrl.control.game import Game
    from jaxrl.control.latency import ActionQueue

    game, queue = Game(EnvConfig()), ActionQueue(LatencyConfig(), 60, 4, noop=0)
    started = time.perf_counter()
    for frame in range(4 * decisions):
        game.ale.act(game.actions[frame // 4 % 6])
    emulated = time.perf_counter()
    for frame in range(4 * decisions):
        if frame % 4 == 0:
            queue.issue(frame)
        queue.advance()
    assert not game.ale.game_over(), "a finished game is not emulated"
    return (time.perf_counter() - emulated) / (emulated - started)
