"""Users' rewards in worker processes: what a fault costs, and where a reward's state stays."""

import asyncio
import contextlib
import logging
import os
import threading
import time

import psutil
import pytest

from jaxrl.config import RewardConfig
from jaxrl.errors import UserError
from jaxrl.rewards.scoring import RewardFailed, Scorer
from jaxrl.rewards.types import Response, Score
from jaxrl.user_code import load_function

FAULTS = {
    "os._exit(0)": "exited with status 0",
    "ctypes.string_at(0)": "signal 11 (Segmentation fault)",
    "os.kill(os.getpid(), 9)": "signal 9",
    "re.match('(a+)+b', 'a' * 99)": "timed out after 0.5 s",  # holds the interpreter's lock
}
SCALE = 2


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr("jaxrl.rewards.user_reward.count_cores", lambda: 2)
    monkeypatch.setattr("jaxrl.rewards.workers.pool._GRACE_SECONDS", 1.0)


def texts(*items):
    return [(text, "") for text in items]


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 10
        while psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    return True


@pytest.mark.parametrize(("kind", "sleep"), [("def", "time.sleep"), ("async def", "await asyncio.sleep")])
def test_a_crash_an_exit_or_a_hang_in_c_costs_one_response(user_scorer, score_all, kind, sleep):
    code = f"import asyncio, ctypes, os, re, time\n{kind} reward(r):\n    {sleep}(0.05)\n    return eval(r.text)"
    scorer = user_scorer(code, timeout=0.5, retries=0)
    results = score_all(scorer, texts("1", "2", *FAULTS, "3", "4"))
    assert [score.reward for score in results[:2] + results[-2:]] == [1, 2, 3, 4]
    for failure, cause in zip(results[2:-2], FAULTS.values(), strict=True):
        assert isinstance(failure, RewardFailed)
        assert cause in str(failure)


def test_a_crash_prints_its_line_and_its_retry_disturbs_no_other_call(user_scorer, score_all, capfd):
    scorer = user_scorer("import ctypes\ndef reward(response):\n    ctypes.string_at(0)", retries=1)
    score_all(scorer, texts(""))
    assert capfd.readouterr().err.count('reward0.py", line 3 in reward') == 2


def test_there_is_a_worker_for_each_core_and_each_runs_many_calls_at_once(user_scorer, score_all, tmp_path):
    code = f"""
        import os, time
        def reward(response):
            open("{tmp_path}/arrived" + response.text, "w").close()
            while sum(name.startswith("arrived") for name in os.listdir("{tmp_path}")) < 12:
                time.sleep(0.01)
            return os.getpid()
    """
    scorer = user_scorer(code, retries=0)
    pids = set()
    while len(pids) < 2:  # The second takes a moment to start.
        pids |= {score.reward for score in score_all(scorer, texts(*map(str, range(12))))}
    assert len(pids - {os.getpid()}) == 2
    scorer.close()
    assert all(map(has_ended, pids))


def test_a_hung_call_ends_with_the_processes_that_it_started(user_scorer, score_all, tmp_path):
    code = f"import os\ndef reward(response):\n    os.system('echo $$ > {tmp_path}/pid; exec sleep 600')"
    [failure] = score_all(user_scorer(code, timeout=0.5, retries=0), texts(""))
    assert "timed out" in str(failure)
    assert has_ended((tmp_path / "pid").read_text())


COUNTER = """
    import itertools, os, time
    NUMBERS = itertools.count(1)
    def reward(response):
        eval(response.text or "0")
        return {"reward": next(NUMBERS), "pid": os.getpid()}
"""


def test_a_files_state_is_shared_by_all_calls_and_outlives_a_time_out(user_scorer, score_all, caplog):
    scorer = user_scorer(COUNTER, timeout=0.5, retries=0)
    hung, *scores = score_all(scorer, texts("time.sleep(60)", *[""] * 8))
    scores += score_all(scorer, texts(""))
    assert isinstance(hung, RewardFailed)
    assert sorted(score.reward for score in scores) == list(range(1, 10))
    assert scores[0].parts["pid"] != os.getpid()
    score_all(scorer, texts("os._exit(0)"))
    assert "exited with status 0, so `NUMBERS` starts anew" in caplog.text
    assert score_all(scorer, texts(""))[0].reward == 1


def test_state_that_an_episode_shares_stays_in_this_process(user_scorer, score_all, tmp_path):
    (tmp_path / "scoreboard.py").write_text("SCORES = {}")
    (tmp_path / "episode.py").write_text("from scoreboard import SCORES\ndef play(): SCORES['a'] = 7")
    play = load_function(f"{tmp_path}/episode.py:play")
    scorer = user_scorer("from scoreboard import SCORES\nreward = lambda response: SCORES[response.text]")
    play()
    assert score_all(scorer, texts("a"))[0].reward == 7


def test_a_closure_shares_its_state_with_the_script_unless_workers_are_asked_for(score_all, caplog):
    seen = []

    def reward(response):
        seen.append(response.text)
        return len(seen)

    with caplog.at_level(logging.INFO, "jaxrl"), contextlib.closing(Scorer(RewardConfig(reward))) as scorer:
        score_all(scorer, texts("a"))
    assert "runs in the trainer's process, because your script may share `seen`" in caplog.text
    with contextlib.closing(Scorer(RewardConfig(reward, workers=1, concurrency=1))) as scorer:
        assert [score.reward for score in score_all(scorer, texts("b", "c"))] == [2, 3]
    assert seen == ["a"]


def test_a_lambda_runs_in_a_worker_and_sees_a_number_change(score_all, monkeypatch):
    with contextlib.closing(Scorer(RewardConfig(lambda _: {"reward": SCALE, "pid": os.getpid()}))) as scorer:
        [before] = score_all(scorer, texts(""))
        monkeypatch.setitem(globals(), "SCALE", 5)
        [after] = score_all(scorer, texts(""))
    assert (before.reward, after.reward) == (2, 5)
    assert before.parts == after.parts != {"pid": os.getpid()}


def test_what_cannot_be_pickled_is_run_here(user_scorer, score_all, caplog):
    lock = threading.Lock()
    config = RewardConfig(lambda _: not lock.locked())
    with contextlib.closing(Scorer(config)) as scorer:
        assert score_all(scorer, texts("")) == [Score(1, True, {})]
    config.workers = 2
    with pytest.raises(UserError, match=r"reward.workers is 2, but it cannot be sent.*lock.*Set it to 0"):
        Scorer(config)
    scorer = user_scorer("reward = lambda response: not response.row['lock'].locked()")
    assert asyncio.run(scorer.score(Response("", [], "stop", "", {"lock": lock}))).correct
    assert "a worker cannot be sent its input" in caplog.text


def test_a_later_worker_runs_the_file_as_it_was_at_the_start(user_scorer, score_all, tmp_path):
    scorer = user_scorer("import os\nreward = lambda r: os._exit(1) if r.text else 1", retries=0)
    (tmp_path / "reward0.py").write_text("reward = lambda r: 2")
    score_all(scorer, texts("exit"))
    assert score_all(scorer, texts(""))[0].reward == 1


def test_a_file_that_can_be_loaded_only_once_keeps_one_worker(user_scorer, score_all, tmp_path, caplog):
    scorer = user_scorer(f"open('{tmp_path}/lock', 'x').close()\nreward = lambda r: 1", retries=0)
    while "stays in 1 worker(s)" not in caplog.text:
        assert score_all(scorer, texts("a", "b", "c")) == [Score(1, True, {})] * 3


def test_a_worker_that_never_loads_holds_up_no_call(user_scorer, score_all, tmp_path):
    code = f"import fcntl\nlock = open('{tmp_path}/lock', 'w')\nfcntl.flock(lock, fcntl.LOCK_EX)\nreward = lambda r: 1"
    assert score_all(user_scorer(code), texts(*"abcdefgh")) == [Score(1, True, {})] * 8


def test_a_file_that_ends_its_process_as_it_loads_is_refused(user_scorer):
    with pytest.raises(UserError, match="its process exited with status 0"):
        user_scorer("import os\nos._exit(0)")


def test_the_calls_beside_a_crash_are_not_run_again_one_by_one(user_scorer, score_all, tmp_path):
    code = f"""
        import asyncio, os
        RUNNING = []
        async def reward(response):
            RUNNING.append(1)
            while not os.path.exists("{tmp_path}/crashed"):  # The first worker dies when it has all the calls.
                if response.text and len(RUNNING) == 32:
                    open("{tmp_path}/crashed", "w").close()
                    os._exit(1)
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.05)
            company = os._exit(1) if response.text else len(RUNNING)
            await asyncio.sleep(0.05)
            RUNNING.pop()
            return company
    """
    crashed, *scores = score_all(user_scorer(code, retries=0), texts("crash", *[""] * 31))
    assert isinstance(crashed, RewardFailed)
    assert max(score.reward for score in scores) == 8


def test_a_number_that_an_episode_changes_stays_in_this_process(score_all, tmp_path):
    (tmp_path / "ramp.py").write_text(
        "played = 0\ndef play():\n global played\n played += 1\nreward = lambda r: played"
    )
    play = load_function(f"{tmp_path}/ramp.py:play")
    with contextlib.closing(Scorer(RewardConfig(f"{tmp_path}/ramp.py:reward"))) as scorer:
        play()
        assert score_all(scorer, texts(""))[0].reward == 1


def test_a_rewards_programs_get_the_trainers_environment_and_end_with_its_worker(user_scorer, score_all, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    code = """
        import os, subprocess
        def reward(response):
            program = subprocess.Popen(["sleep", "600"]).pid
            return {"reward": "PYTHONHASHSEED" not in os.environ, "worker": os.getpid(), "program": program}
    """
    monkeypatch.setattr("jaxrl.rewards.workers.process.os.killpg", lambda *_: None)  # as when the trainer is killed
    [score] = score_all(user_scorer(code), texts(""))
    os.kill(int(score.parts["worker"]), 9)
    assert score.correct and has_ended(score.parts["program"])


def test_closing_lets_a_worker_flush_its_files(user_scorer, score_all, tmp_path):
    scorer = user_scorer(f"LOG = open('{tmp_path}/log', 'w')\nreward = lambda r: LOG.write(r.text)")
    score_all(scorer, texts("line"))
    scorer.close()
    assert (tmp_path / "log").read_text() == "line"
