"""One evaluation from start to end: plays the games, prints the scores and writes the files."""

import logging
from collections.abc import Callable

from etils import epath

from jaxrl.appo_config import AppoConfig
from jaxrl.control import evaluation
from jaxrl.control.learner import Learner
from jaxrl.runs.run_folder import json_lines
from jaxrl.telemetry.metrics import Metrics, number

log = logging.getLogger("jaxrl")


def score_policy(
    config: AppoConfig, learner: Learner, step: int, file: epath.Path, *, in_full: bool, check_stop: Callable[[], None]
) -> Metrics:
    """Plays under each condition, writes the games to `file` and returns their metrics.

    An evaluation `in_full` takes `eval.conditions`, not the interim ones, and puts a plot and a video beside `file`.
    """
    conditions = config.eval.conditions if in_full else config.eval.interim_conditions
    if not conditions:
        return {}
    file.parent.mkdir(parents=True, exist_ok=True)
    log.info("Playing %d games under each of: %s.", config.eval.games, ", ".join(conditions))
    games = evaluation.play_games(config, learner.decide, learner.memory_size, conditions, check_stop)
    file.write_bytes(json_lines(games))
    metrics = evaluation.summarise(games)
    _print_scores(metrics, step)
    if in_full:
        from jaxrl.control import pictures  # matplotlib is slow to import

        title = f"{config.env.game}, {config.eval.policy} actions, after {step:,} decisions"
        (file.parent / f"{file.stem}.png").write_bytes(pictures.plot_scores(metrics, title, config.env.env_fps))
        if config.eval.video:
            video = pictures.film_game(config, learner.decide, learner.memory_size, conditions[0])
            (file.parent / f"{file.stem}.mp4").write_bytes(video)
        log.info("The games are in %s, with the plot%s beside it.", file, " and the video" if config.eval.video else "")
    return metrics


def _print_scores(metrics: Metrics, step: int) -> None:
    for name in evaluation.conditions_of(metrics):
        score = number(metrics, f"eval/{name}/score")
        high = metrics[f"eval/{name}/score_high"]
        interval = "" if high is None else f" ± {high - score:,.1f}"
        log.info("Score after %s decisions, %s: %s%s", f"{step:,}", name, f"{score:,.1f}", interval)
        if cut := metrics[f"eval/{name}/truncated"]:
            log.warning("%.0f%% of those games were cut off, which lowers the score. See eval.max_frames.", 100 * cut)
