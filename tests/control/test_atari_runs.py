"""Whole runs on the real emulator, with a narrow network."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest

pytest.importorskip("ale_py", reason="needs the atari extra")

import jaxrl
from jaxrl import cli
from jaxrl.control.evaluation import summarise
from jaxrl.flags import load_config
from tests import tiny_runs

pytestmark = pytest.mark.slow


def flags(run_dir, **changes):
    settings = {
        "run_dir": run_dir,
        "steps": 256,
        "env.count": 4,
        "env.frame_stack": 2,
        "env.max_frames": 100,
        "network.width": 16,
        "appo.rollout": 8,
        "appo.batch_size": 16,
        "appo.mini_batches": 2,
        "appo.devices": 1,
        "actors.count": 2,
        "eval.games": 0,
        "eval.max_frames": 200,
        "eval.conditions": "train,fixed_0,fixed_5",
        **{key.replace("__", "."): value for key, value in changes.items()},
    }
    return ["--config=appo_latency", *(f"--config.{key}={value}" for key, value in settings.items())]


def test_a_thread_trains_from_python(tmp_path):
    config = load_config("appo_latency", flags(tmp_path, steps=32)[1:])
    with ThreadPoolExecutor() as pool:
        lines = pool.submit(jaxrl.train, config).result()
    assert lines == tiny_runs.lines(tmp_path / "metrics.jsonl") and lines[-1]["step"] == 32


def test_a_synchronous_run_repeats_exactly_and_can_be_evaluated(tmp_path, capsys):
    import cv2

    first, second = tmp_path / "first", tmp_path / "second"
    assert cli.main(["train", *flags(first, actors__asynchronous=False, eval__games=2)]) == 0
    assert cli.main(["train", *flags(second, actors__asynchronous=False, checkpoint__every=32)]) == 0
    lines = tiny_runs.metrics(first)
    assert [line["step"] for line in lines] == list(range(0, 257, 32))
    assert [{k: v for k, v in line.items() if not k.startswith("eval/")} for line in lines] == tiny_runs.metrics(second)
    assert {line["policy_lag/max"] for line in lines[1:]} == {0}
    jax.tree.map(np.testing.assert_array_equal, tiny_runs.arrays(first, 256), tiny_runs.arrays(second, 256))
    games = tiny_runs.lines(first / "episode_metrics.jsonl")
    assert games == tiny_runs.lines(second / "episode_metrics.jsonl")
    assert [game["frames"] for game in games] == [100] * 8  # 64 decisions in each of 4, at 25 a game

    capsys.readouterr()
    assert cli.main(["eval", *flags(first, eval__games=2), "--step", "best"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == {k: v for k, v in lines[-1].items() if k.startswith(("eval/", "step"))}
    assert (printed["eval/fixed_5/delay_frames"], printed["eval/fixed_0/games"]) == (5, 2)
    assert cv2.imread(str(first / "eval_step_000256.png")).std() > 0
    assert cv2.VideoCapture(str(first / "eval_step_000256.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 200

    assert cli.main(["train", *flags(first, env__game="Pong")]) == 1
    assert "env.game 'demon_attack' -> 'pong'" in capsys.readouterr().err
    assert cli.main(["train", "--config=dapo", f"--config.run_dir={first}"]) == 1
    assert "holds an Atari run" in capsys.readouterr().err


def test_the_latest_five_checkpoints_and_the_best_are_kept_across_a_resume(tmp_path):
    from jaxrl.appo_config import AppoConfig
    from jaxrl.runs import checkpoints

    folder = checkpoints.absolute(str(tmp_path))
    for scores in ({1: None, 2: 7.0, 3: 9.0, 4: 8.0}, dict.fromkeys(range(5, 11), 1.0)):
        saver = checkpoints.Saver(folder, AppoConfig().checkpoint, keep_best=True)
        for step, score in scores.items():
            saver.save(step, {"params": {"x": np.ones(1)}}, {}, score)
        saver.wait()
    assert checkpoints.saved_steps(folder) == [3, 6, 7, 8, 9, 10]
    assert checkpoints.find(str(tmp_path), "best").name == "3"


def test_a_run_outlives_dead_and_stalled_actors_up_to_a_limit_and_resumes(tmp_path):
    log = tmp_path / "metrics.jsonl"
    process = tiny_runs.start(flags(tmp_path, steps=10**6, actors__timeout=3, actors__restarts=2))

    def seen(restarts):
        tiny_runs.wait_until(lambda: log.exists() and f'"actor_restarts": {restarts}' in log.read_text(), process)

    def oldest_actor():
        actors = [child for child in psutil.Process(process.pid).children() if "spawn_main" in str(child.cmdline())]
        return min(actors, key=psutil.Process.create_time)

    try:
        for restarts, number in enumerate((signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL)):
            seen(restarts)
            os.kill(oldest_actor().pid, number)
    finally:
        errors = tiny_runs.finish(process, 1)
    assert "died, with exit code -9. A new one" in errors
    assert "stalled" in errors
    assert "actors.restarts=2 allows no more" in errors

    before = tiny_runs.metrics(tmp_path)
    assert max(line.get("policy_lag/max", 0) for line in before) > 0
    steps = before[-1]["step"] + 64
    assert cli.main(["train", *flags(tmp_path, steps=steps)]) == 0
    after = tiny_runs.metrics(tmp_path)
    assert after[:-2] == before
    assert (after[-1]["step"], after[-1]["updates"]) == (steps, steps // 32 * 4)
    assert tiny_runs.arrays(tmp_path, steps, "adam")["count"] == steps // 32 * 4
    assert tiny_runs.arrays(tmp_path, steps, "normalisers")["inputs"]["seen"] == 1 + steps // 8 * 9


def test_the_interval_is_students():
    games = [{"condition": "train", "score": s, "frames": 1, "delay_frames": 4, "truncated": False} for s in (1, 2, 6)]
    metrics = summarise(games)
    assert metrics["eval/score"] == 3
    assert metrics["eval/train/score_high"] == pytest.approx(3 + 4.3027 * (7 / 3) ** 0.5, abs=1e-3)
