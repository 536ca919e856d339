"""APPO on DemonAttack against Sample Factory's, with the published network, latency, rollout and mini-batch.

Both sides step jaxrl's `Game`, in float32. An iteration is 2 epochs over 4 mini-batches from 64 games. jaxrl and the
peer's two modes take turns, an iteration each. The first compiles and the last saves a checkpoint, so neither is timed.
Memory is the peak in those two, polled each second, of the proportional set sizes of all of a side's processes.
"""

import logging
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from statistics import fmean
from typing import Any

import psutil

from benchmarks import turns
from benchmarks.harness import PLAIN_ALLOCATOR, Bench, Result
from benchmarks.table import Line, ratio, spread

TARGET = 1.5  # times the frames a second of each mode, and so of the faster
MODES = ("asynchronous", "serial")
PEER = "benchmarks.peers.sample_factory_appo"


def row(bench: Bench) -> Iterator[Line]:
    size = {"games": 64, "rollout": 64, "batch_size": 1024, "mini_batches": 4}
    work = {"games": 4, "rollout": 8, "batch_size": 16, "mini_batches": 2} if bench.smoke else size
    work["iterations"] = bench.steps + 2
    frames = 4 * work["batch_size"] * work["mini_batches"]

    def speeds(result: Result) -> list[float]:
        return [frames / step["seconds"] for step in result["steps"][1 : bench.steps + 1]]

    def describe(result: Result) -> str:
        return f"{spread(speeds(result), ',.0f', ' frames/s')}, {result['all_gib']:.1f} GiB"

    sides = [bench.function("jaxrl: Atari", __name__, work, variables=PLAIN_ALLOCATOR)]
    for mode in MODES if bench.peers else ():
        arguments = work | {"serial": mode == "serial"}
        sides.append(bench.function(f"Sample Factory: {mode}", PEER, arguments, environment="sample-factory"))
    ours, *peers = bench.take_turns(sides, bench.steps + 1)
    for mode, theirs in zip_longest(MODES, peers):
        line = Line(f"APPO, against {mode} Sample Factory", describe(ours), target=f"{TARGET:g}x, in no more memory")
        if theirs:
            speed, text = ratio(speeds(ours), speeds(theirs))
            met = speed >= TARGET and ours["all_gib"] <= theirs["all_gib"]
            line = line._replace(against=describe(theirs), ratio=text, met=met)
        yield line
    share = fmean(ours["latency_share"])
    yield Line(
        "The latency layer", "", "bare emulation", spread(ours["latency_share"], ".1%"), "under 10%", share < 0.1
    )


class Iterations:
    """Ends a side's turns, and polls its memory in the iterations that are not timed: the first and the last.

    A poll takes about 25 ms for each GiB, which in a timed iteration would slow the larger side more.
    """

    def __init__(self, count: int) -> None:
        self.peak_gib = 0.0
        self._timed = range(1, count - 1)
        self._finished = 0

    def end_one(self) -> None:
        self._finished += 1
        turns.end_step()

    def poll(self) -> None:
        if self._finished in self._timed:
            return
        own = psutil.Process()
        with suppress(psutil.Error):
            size = sum(each.memory_full_info().pss for each in (own, *own.children(recursive=True)))
            self.peak_gib = max(self.peak_gib, size / 2**30)


def watch(iterations: int) -> Iterations:
    """Starts to poll each second, until the process ends."""
    watched = Iterations(iterations)

    def keep_polling() -> None:
        while True:
            watched.poll()
            time.sleep(1)

    threading.Thread(target=keep_polling, daemon=True).start()
    return watched


def measure(games: int, rollout: int, batch_size: int, mini_batches: int, iterations: int) -> dict[str, Any]:
    from jaxrl.control.commands import train
    from jaxrl.flags import load_config

    watched = watch(iterations)

    def end_at_progress(record: logging.LogRecord) -> bool:
        if record.msg.startswith("Step %d/"):
            watched.end_one()
        return True

    config = load_config("appo_latency:published")
    config.env.count = games
    config.eval.games = 0
    config.appo.rollout = rollout
    config.appo.batch_size = batch_size
    config.appo.mini_batches = mini_batches
    config.steps = iterations * config.appo.decisions
    config.checkpoint.every_seconds = 0  # its clock runs in the other sides' turns
    log = logging.getLogger("jaxrl")
    log.setLevel(logging.INFO)
    log.addFilter(end_at_progress)
    with tempfile.TemporaryDirectory() as config.run_dir:
        train(config)
    return {"all_gib": watched.peak_gib, "latency_share": [_latency_share() for _ in range(3)]}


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
