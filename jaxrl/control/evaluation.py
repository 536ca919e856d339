"""Raw scores of whole games under each latency condition."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

from jaxrl.appo_config import AppoConfig, condition
from jaxrl.control.actor import Actor, ActorLost, divide_games
from jaxrl.control.game import GameResult, Play
from jaxrl.control.rollouts import Decide, sample
from jaxrl.errors import Stopped
from jaxrl.telemetry.metrics import Metrics

_GAMES_PER_SLOT = 3  # at least, since the policy runs for idle slots too


class EvaluatedGame(GameResult):
    """A line of an evaluation's file."""

    condition: str
    game: int


def play_games(
    config: AppoConfig, decide: Decide, memory_size: int, conditions: Sequence[str], check_stop: Callable[[], None]
) -> list[EvaluatedGame]:
    """Plays `eval.games` under each condition. Game n starts the same way under each, and in every evaluation."""
    wanted = [(name, game) for name in dict.fromkeys(conditions) for game in range(config.eval.games)]
    slots = min(config.env.count, math.ceil(len(wanted) / _GAMES_PER_SLOT))
    shares = divide_games(slots, config.actors.count)
    stop = threading.Event()
    played: list[EvaluatedGame] = []
    with ThreadPoolExecutor(len(shares)) as threads, ExitStack() as cleanup:
        actors = [cleanup.enter_context(closing(Actor(config, numbers))) for numbers in shares]
        cleanup.callback(stop.set)
        running = {
            threads.submit(_play_on_actor, config, decide, memory_size, actor, wanted[i :: len(actors)], stop)
            for i, actor in enumerate(actors)
        }
        while running:
            check_stop()
            done, running = wait(running, 0.1, FIRST_EXCEPTION)
            for future in done:
                try:
                    played += future.result()
                except ActorLost as lost:
                    raise Stopped(f"Error in evaluation: {lost}") from None
    return sorted(played, key=lambda game: (conditions.index(game["condition"]), game["game"]))


def _play_on_actor(
    config: AppoConfig,
    decide: Decide,
    memory_size: int,
    actor: Actor,
    games: Sequence[tuple[str, int]],
    stop: threading.Event,
) -> list[EvaluatedGame]:
    """Plays `games`, each a condition and a number. A slot takes the next one as soon as it is free."""
    slots = len(actor.numbers)
    memory = np.zeros((slots, memory_size), np.float32)
    randoms = [np.random.default_rng(0)] * slots  # idle slots draw actions too
    waiting = deque(games)
    playing: dict[int, tuple[str, int]] = {}  # by slot
    played: list[EvaluatedGame] = []
    while (waiting or playing) and not stop.is_set():
        plays = {}
        for slot in range(slots):
            if waiting and slot not in playing:
                name, game = waiting.popleft()
                playing[slot] = name, game
                plays[slot] = evaluation_play(config, name, game)
                randoms[slot] = action_random(config.seed, game)
        actor.start(plays)
        logprobs, _, memory, _ = decide(actor.stacks, memory)
        memory = memory.copy()  # JAX's is read-only
        actions = choose(config.eval.policy, logprobs, randoms)
        outcomes = actor.step({slot: int(actions[slot]) for slot in playing})
        for slot, outcome in zip(list(playing), outcomes, strict=True):
            if outcome.ended:
                memory[slot] = 0
            if outcome.result:
                name, game = playing.pop(slot)
                played.append({"condition": name, "game": game, **outcome.result})
    return played


def evaluation_play(config: AppoConfig, name: str, game: int) -> Play:
    """Says how to play game number `game` under the condition `name`."""
    return Play(condition(name, config), config.seed, (game,), config.eval.max_frames)


def action_random(seed: int, game: int) -> np.random.Generator:
    """Returns the generator of an evaluation game's actions."""
    return np.random.default_rng([seed, game, 3])


def choose(
    policy: str, logprobs: Float[np.ndarray, "games actions"], randoms: list[np.random.Generator]
) -> Int[np.ndarray, " games"]:
    """Chooses each game's action as `eval.policy` says."""
    if policy == "greedy":
        return logprobs.argmax(1)
    return sample(logprobs if policy == "sampled" else np.zeros_like(logprobs), randoms)


def summarise(played: Sequence[EvaluatedGame]) -> Metrics:
    """Returns each condition's means, with Student's 95% interval of the score."""
    metrics: Metrics = {}
    for name in dict.fromkeys(game["condition"] for game in played):
        games = [game for game in played if game["condition"] == name]
        scores = [game["score"] for game in games]
        mean = float(np.mean(scores))
        own: Metrics = {
            "score": mean,
            "frames": float(np.mean([game["frames"] for game in games])),
            "delay_frames": float(np.mean([game["delay_frames"] for game in games])),
            "truncated": float(np.mean([game["truncated"] for game in games])),
            "games": len(games),
            "score_low": None,
            "score_high": None,
        }
        if len(games) > 1:
            half_width = float(stats.t.ppf(0.975, len(games) - 1) * stats.sem(scores))
            own["score_low"] = mean - half_width
            own["score_high"] = mean + half_width
        metrics |= {f"eval/{name}/{key}": value for key, value in own.items()}
    if "eval/train/score" in metrics:
        metrics["eval/score"] = metrics["eval/train/score"]
    return metrics


def conditions_of(metrics: Metrics) -> list[str]:
    """Returns the names of the conditions that `summarise` found."""
    return [key.split("/")[1] for key in metrics if key.startswith("eval/") and key.endswith("/games")]
