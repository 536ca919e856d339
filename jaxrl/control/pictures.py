"""A plot of score against latency, and a video of one game."""

import io
import tempfile
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure

from jaxrl.appo_config import AppoConfig
from jaxrl.control.evaluation import action_random, choose, conditions_of, evaluation_play
from jaxrl.control.game import Game
from jaxrl.control.rollouts import Decide
from jaxrl.telemetry.metrics import Metrics, number


def plot_scores(metrics: Metrics, title: str, fps: int | float) -> bytes:
    """Returns a PNG. The fixed delays are joined by a line; each other condition stands at its mean delay."""
    figure = Figure((6.4, 4), layout="constrained")
    axes = figure.subplots()
    conditions = conditions_of(metrics)
    fixed = [name for name in conditions if name.startswith("fixed")]
    fixed.sort(key=lambda name: number(metrics, f"eval/{name}/delay_frames"))
    lines = {"fixed": fixed} if fixed else {}
    lines |= {name: [name] for name in conditions if name not in fixed}
    for label, members in lines.items():
        delay, score, high = (
            np.array([metrics[f"eval/{name}/{key}"] for name in members], float)
            for key in ("delay_frames", "score", "score_high")
        )
        axes.errorbar(delay * 1000 / fps, score, high - score, fmt="o-", capsize=3, label=label)
    axes.set(title=title, xlabel="Mean applied delay (ms)", ylabel="Mean score, with its 95% interval")
    axes.set_ylim(min(0, axes.get_ylim()[0]))
    axes.grid(alpha=0.3)
    axes.legend()
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=120)
    return png.getvalue()


def film_game(config: AppoConfig, decide: Decide, memory_size: int, name: str) -> bytes:
    """Returns an MP4 of every frame of the first game under the condition `name`, in simulated time."""
    game = Game(config.env)
    memory = np.zeros((1, memory_size), np.float32)
    randoms = [action_random(config.seed, 0)]
    height, width = game.ale.getScreenDims()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "game.mp4"
        video = cv2.VideoWriter(str(file), cv2.VideoWriter.fourcc(*"mp4v"), config.env.env_fps, (2 * width, height))
        # The console's pixels are twice as wide as they are high.
        game.on_frame = lambda: video.write(game.ale.getScreenRGB()[..., ::-1].repeat(2, 1))
        game.start(evaluation_play(config, name, 0))
        result = None
        while not result:
            logprobs, _, memory, _ = decide(game.stack[None], memory)
            _, ended, result = game.step(int(choose(config.eval.policy, logprobs, randoms)[0]))
            if ended:
                memory = np.zeros_like(memory)
        video.release()
        return file.read_bytes()
