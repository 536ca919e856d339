import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from jaxrl.config import RewardConfig
from jaxrl.errors import UserError
from jaxrl.rewards.scoring import RewardFailed, Scorer
from jaxrl.rewards.types import Response, Score

both_kinds = pytest.mark.parametrize("kind", ["def", "async def"])
SLEEP = {"def": "time.sleep", "async def": "await asyncio.sleep"}


def source(kind, *body, arguments=""):
    lines = "".join(f"    {line.replace('SLEEP', SLEEP[kind])}\n" for line in body)
    return f"import asyncio, sys, time, numpy\n{kind} reward(response{arguments}):\n{lines}"


@both_kinds
def test_a_function_gets_the_whole_response_and_its_arguments(user_scorer, kind):
    seen = []
    code = source(kind, "seen.append(response)", "return scale", arguments=", seen, scale")
    scorer = user_scorer(code, args={"seen": seen, "scale": 0.5})
    response = Response(" text\n", [1, 2], "length", "7", {"id": 3})
    assert asyncio.run(scorer.score(response)) == Score(0.5, True, {})
    assert seen == [response]
    assert not scorer.needs_answer


@pytest.mark.parametrize(
    ("result", "score"),
    [
        ("0", Score(0, False, {})),
        ("True", Score(1, True, {})),
        ("numpy.float32(-2)", Score(-2, False, {})),
        ("{'reward': 0.1, 'correct': numpy.False_, 'format': True}", Score(0.1, False, {"format": 1.0})),
        ("{'reward': -1, 'correct': 1}", Score(-1, True, {})),
    ],
)
def test_results(user_scorer, score_all, result, score):
    assert score_all(user_scorer(source("def", f"return {result}"), workers=0), [("", "")]) == [score]


@both_kinds
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("return float('nan')", "finite number; got nan"),
        ("return float('inf')", "finite number; got inf"),
        ("return None", "got None"),
        ("return '1'", "got '1'"),
        ("return {'score': 1}", "no `reward` key"),
        ("return {'reward': 1, 'part': float('inf')}", "`part` must be a finite"),
        ("return {'reward': 1, 'correct': 0.5}", "true or false"),
        ("response.row['id']", "KeyError: 'id' (reward0.py, line 3)"),
        ("raise TimeoutError('judge')", "TimeoutError: judge"),
        ("raise asyncio.CancelledError", "CancelledError"),
        ("sys.exit(3)", "SystemExit"),
    ],
)
def test_failures_name_their_cause(user_scorer, score_all, kind, line, cause):
    [failure] = score_all(user_scorer(source(kind, line)), [("", "")])
    assert isinstance(failure, RewardFailed)
    assert cause in str(failure)


@pytest.mark.parametrize(("retries", "attempts", "outcome"), [(1, 2, RewardFailed), (5, 3, Score)])
def test_retries(user_scorer, score_all, retries, attempts, outcome):
    calls = []
    code = source("def", "calls.append(1)", "return 1 / (len(calls) > 2)", arguments=", calls")
    [result] = score_all(user_scorer(code, args={"calls": calls}, retries=retries), [("", "")])
    assert (len(calls), type(result)) == (attempts, outcome)


@both_kinds
def test_concurrency_is_bounded_across_threads_and_queueing_is_not_timed(user_scorer, score_all, kind):
    body = ["live.append(1)", "count = len(live)", "SLEEP(0.1)", "live.pop()", "return count"]
    code = source(kind, *body, arguments=", live")
    scorer = user_scorer(code, args={"live": []}, concurrency=3, timeout=0.8, retries=0)
    with ThreadPoolExecutor(2) as threads:
        batches = list(threads.map(lambda _: score_all(scorer, [("", "")] * 15), range(2)))
    assert max(score.reward for batch in batches for score in batch) == 3


@both_kinds
def test_a_hung_call_does_not_hold_its_slot(user_scorer, score_all, kind):
    code = source(kind, "SLEEP(float(response.text))", "return 1")
    hung, next_one = score_all(user_scorer(code, concurrency=1, timeout=0.3), [("60", ""), ("0", "")])
    assert "timed out after 0.3 s" in str(hung)
    assert next_one.correct


@both_kinds
def test_cancelling_frees_the_slot_and_skips_queued_calls(user_scorer, kind):
    calls, started = [], threading.Event()
    body = ["calls.append(response.text)", "started.set()", "SLEEP(float(response.text))", "return 1"]
    code = source(kind, *body, arguments=", calls, started")
    scorer = user_scorer(code, args={"calls": calls, "started": started}, concurrency=1)

    async def run():
        first, queued = (asyncio.create_task(scorer.score(Response(t, [], "stop", "", {}))) for t in ("60", "61"))
        await asyncio.to_thread(started.wait, 10)
        queued.cancel()
        first.cancel()
        return await asyncio.wait_for(scorer.score(Response("0", [], "stop", "", {})), 10)

    assert asyncio.run(run()).correct
    assert calls == ["60", "0"]


def test_a_plain_function_that_spins_is_ended(user_scorer, score_all):
    seen = []
    body = ["import threading", "seen.append(threading.current_thread())", "while True: pass"]
    scorer = user_scorer(source("def", *body, arguments=", seen"), args={"seen": seen}, timeout=0.3, retries=0)
    assert "timed out after 0.3 s" in str(score_all(scorer, [("", "")])[0])
    seen[0].join(10)
    assert not seen[0].is_alive()


@pytest.mark.parametrize(("block", "loops"), [("while True: pass", 1), ("time.sleep(60)", 2)])
def test_an_async_function_that_blocks_its_loop_fails_alone(user_scorer, score_all, block, loops):
    seen = []
    body = ["seen.append(asyncio.get_running_loop())", "if response.text:", f"    {block}", "SLEEP(0.1)", "return 1"]
    scorer = user_scorer(source("async def", *body, arguments=", seen"), args={"seen": seen}, timeout=0.7)
    before, blocker, after = score_all(scorer, [("", ""), ("block", ""), ("", "")])
    assert "blocked the event loop" in str(blocker)
    assert before == after == Score(1, True, {})
    assert len(set(seen)) == loops  # The loop, and any client made on it, is kept where it can be freed.


def test_an_exit_in_a_task_of_the_rewards_does_not_end_its_loop(user_scorer, score_all):
    body = ["async def leave(): sys.exit(3)", "if response.text: await asyncio.create_task(leave())", "return 1"]
    left, next_one = score_all(user_scorer(source("async def", *body), concurrency=1), [("leave", ""), ("", "")])
    assert "SystemExit: 3" in str(left)
    assert next_one.correct


def test_a_call_that_holds_the_interpreter_is_located(user_scorer, score_all, monkeypatch, capfd):
    monkeypatch.setattr("jaxrl.rewards.function_runner._FROZEN_SECONDS", 0.2)
    code = source("def", "import ctypes", "ctypes.PyDLL(None).sleep(1)")  # PyDLL keeps the interpreter's lock.
    score_all(user_scorer(code, timeout=0.3, retries=0, workers=0), [("", "")])
    assert 'reward0.py", line 4 in reward' in capfd.readouterr().err


def test_no_hung_function_blocks_the_exit_and_nothing_heavy_is_imported(tmp_path):
    hangs = [
        source("def", "time.sleep(600)"),
        source("def", "while True: pass"),
        source("async def", "await asyncio.to_thread(time.sleep, 600)"),
        source("async def", "while True: pass"),
    ]
    for index, code in enumerate(hangs):
        (tmp_path / f"hang{index}.py").write_text(code)
    (tmp_path / "rows.jsonl").write_text('{"response": "a"}')
    program = f"""
import sys
import jaxrl.data.problems
from jaxrl.config import RewardConfig
from jaxrl.rewards.grade import grade_file
for index in range({len(hangs)}):
    config = RewardConfig(f"{tmp_path}/hang{{index}}.py:reward", timeout=0.1, workers=0)
    assert grade_file("{tmp_path}/rows.jsonl", config) == 1
assert not {{"jax", "torch", "transformers", "sympy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], timeout=60, check=True)


def test_a_reward_file_can_import_its_neighbour(user_scorer, score_all, tmp_path):
    (tmp_path / "reward_weights.py").write_text("WEIGHT = 4")
    scorer = user_scorer("from reward_weights import WEIGHT\nreward = lambda response: WEIGHT")
    assert score_all(scorer, [("", "")])[0].reward == 4


@pytest.mark.parametrize(
    ("code", "args", "message"),
    [
        ("def reward(response): ...", {"scale": 1}, "unexpected keyword argument 'scale'"),
        ("def reward(response, scale): ...", {}, "missing a required argument: 'scale'"),
        ("def other(response): ...", {}, "no function `reward`"),
        ("def reward(:", {}, "SyntaxError.*line 1"),
        ("\nimport not_installed", {}, "not_installed.*line 2"),
    ],
)
def test_a_bad_function_is_refused_at_once(user_scorer, code, args, message):
    with pytest.raises(UserError, match=message):
        user_scorer(code, args=args)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (RewardConfig("maths"), "Unknown reward `maths`"),
        (RewardConfig("gone.py:f"), "there is no file"),
        (RewardConfig("reward.py"), "file.py:function"),
        (RewardConfig("math", {"strict": True}), "takes no arguments"),
    ],
)
def test_a_bad_name_is_refused_at_once(config, message):
    with pytest.raises(UserError, match=message):
        Scorer(config)
