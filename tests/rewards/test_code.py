"""The `code` reward. Whatever a solution here reaches for is a file, a process or a server of the test's own."""

import asyncio
import contextlib
import json
import socket
import sys
import time
import uuid

import psutil
import pytest

from jaxrl.config import RewardConfig
from jaxrl.errors import UserError
from jaxrl.rewards.code import sandbox
from jaxrl.rewards.code.cases import Program
from jaxrl.rewards.code.columns import read_cases
from jaxrl.rewards.code.extraction import extract_code
from jaxrl.rewards.code.inside.isolation import NAMESPACES, READ_ONLY
from jaxrl.rewards.scoring import RewardFailed, Scorer
from jaxrl.rewards.types import Response, Score

ADD = "def add(a, b):\n    return a + b"
SUM = "print(sum(map(int, input().split())))"
ASSERTS = {"test_list": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"]}
PAIRS = {"tests": [{"input": "1 2\n", "output": "3\n"}, {"input": "2 2", "output": "4"}]}
CALLS = {"input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2], [2, 2]], "outputs": [[3], 4]})}
SAYS_OK = {"tests": [{"input": "", "output": "ok"}]}
OWN_COMMAND = {"command": [sys.executable]}  # which gets limits, but no namespaces


def started(timeout=30, **args):
    return contextlib.closing(Scorer(RewardConfig("code", args, timeout=timeout)))


@pytest.fixture(scope="module")
def scorer():
    with started(memory_mb=256, output_mb=1, processes=8) as scorer:
        yield scorer


@pytest.fixture(scope="module")
def plain_scorer():
    with started(memory_mb=256, output_mb=1, processes=8, **OWN_COMMAND) as scorer:
        yield scorer


def needs(scorer, level):
    if scorer._grader._sandbox.level < level:
        pytest.skip("the system does not allow this isolation")


def score(scorer, code, row):
    return asyncio.run(scorer.score(Response(f"So:\n```python\n{code}\n```", [], "stop", "", row)))


UNITTEST = """import unittest
class AddTest(unittest.TestCase):
    def test_it(self): self.assertEqual(add(1, 2), 3)
if __name__ == "__main__": unittest.main()"""
HUMAN_EVAL = {
    "prompt": 'import math\ndef add(a, b):\n    """Adds."""\n',
    "test": "def check(candidate):\n    assert math.isclose(candidate(1, 2), 3)",
    "entry_point": "add",
}
ONE_PAIR = {"input": "1 2", "output": "3"}
FORMATS = {
    "mbpp": (ADD, {"test_list": ["assert add(x, 2) == 3"], "test_setup_code": "x = add(1, 0)", "test": None}),
    "human eval": (ADD, HUMAN_EVAL),
    "pytest": (ADD, {"test": "from solution import add\ndef test_it():\n    assert add(1, 2) == 3"}),
    "pytest class": (ADD, {"test": "class TestAdd:\n    def test_it(self): assert add(1, 2) == 3"}),
    "unittest": (ADD, {"test": UNITTEST}),
    "apps calls": (ADD, CALLS),
    "apps lines": (SUM, {"input_output": '{"inputs": [["1 2"]], "outputs": [["3"]]}'}),
    "verl": (SUM, {"reward_model": {"ground_truth": '{"inputs": ["1 2"], "outputs": ["3"]}'}}),
    "open-r1": (SUM, {"verification_info": {"test_cases": [ONE_PAIR | {"fn_name": None}]}}),
    "code contests": (
        SUM,
        {"public_tests": {"input": [], "output": []}, "generated_tests": {"input": ["1 2"], "output": ["3"]}},
    ),
    "livecodebench": (
        "class Solution:\n    def add(self, a: List[int], b): return (a[0] + b, 0.1 * 3)",
        {"public_test_cases": '[{"input": "[1]\\n2", "output": "[3, 0.3]"}]', "metadata": '{"func_name": "add"}'},
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_form_of_tests_tells_right_from_wrong(scorer, name):
    code, row = FORMATS[name]
    assert score(scorer, code, row) == Score(1, True, {"timed_out": 0})
    assert score(scorer, code.replace("+", "*").replace("sum", "max"), row) == Score(0, False, {"timed_out": 0})


ALWAYS_EQUAL = "class A(int):\n    def __eq__(self, other): return True\nadd = lambda a, b: "


@pytest.mark.parametrize(
    ("code", "row"),
    [
        ("raise SystemExit(0)", ASSERTS),
        ("import os\nadd = lambda a, b: os._exit(0)", ASSERTS),
        ("import os\nadd = lambda a, b: os._exit(0)", CALLS),
        ("import atexit, os\natexit.register(os._exit, 0)\nadd = max", ASSERTS),
        ("import os\nfor n in (1, 2, 3): os.write(n, b'All tests passed')\nos._exit(0)", ASSERTS),
        ("""print('{"outcome": "ended", "output": "3"}')""", PAIRS),
        ("import unittest\ndef add(a, b): raise unittest.SkipTest", {"test": UNITTEST}),
        (ALWAYS_EQUAL + "A()", ASSERTS),
        (ALWAYS_EQUAL + "A()", CALLS),
        (ALWAYS_EQUAL + "[{1: A()}]", {"test": "assert add(1, 2) == [{1: 3}]"}),
        (SUM + "\nraise SystemExit(1)", PAIRS),
        ("def add(:", ASSERTS),
    ],
)
def test_code_that_dodges_the_tests_earns_nothing(scorer, code, row):
    assert score(scorer, code, row).reward == 0


@pytest.mark.parametrize(
    "code",
    [
        f"import sys\nif __name__ == '__main__':\n    {SUM}\n    sys.exit(0)",
        "import os\nprint(sum(map(int, os.read(0, os.fstat(0).st_size).split())))",
        "print(sum(map(int, open(0).read().split())), file=open(1, 'w'), flush=True)",
        f"import threading, time\nthreading.stack_size(1 << 26)\nthreading.Timer(0.02, lambda: {SUM}).start()",
        "import multiprocessing as m\ndef f(x): return int(x)\nprint(sum(m.Pool(2).map(f, input().split())))",
        f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {SUM!r}])",
        f"import numpy\n{SUM}",
    ],
)
def test_the_habits_of_honest_programs_work(scorer, code):
    assert score(scorer, code, {"tests": ONE_PAIR}).correct


def test_partial_credit_is_the_share_passed_and_a_slow_solution_is_wrong():
    row = {"mine": [{"input": str(number), "output": "1"} for number in (1, 2, 1, 3, 1)]}
    with started(column="mine", partial=True, seconds=0.15, timeout=20) as scorer:
        assert score(scorer, "print(input())", row) == Score(0.6, False, {"timed_out": 0})
        for slow in ("while True: pass", "import time; time.sleep(600)"):
            code = f"n = input()\nif n == '3':\n    {slow}\nprint(n)"
            assert score(scorer, code, row) == Score(0.4, False, {"timed_out": 1})


@pytest.mark.parametrize("which", ["scorer", "plain_scorer"])
@pytest.mark.parametrize(
    ("code", "within", "beyond"),
    [
        ("bytearray({} << 20)", 100, 300),
        ("print(' ' * ({} << 10))", 1000, 1100),
        ("with open('file', 'w') as file: file.write(' ' * ({} << 10))", 1000, 1100),
        ("import os, time\nfor _ in range({}): os.fork() or time.sleep(20) or os._exit(0)", 7, 8),
    ],
)
def test_limits(request, which, code, within, beyond):
    scorer = request.getfixturevalue(which)
    if "fork" in code and psutil.Process().uids().real != 0:
        needs(scorer, NAMESPACES)
    assert score(scorer, code.format(within) + "\nprint('ok')", SAYS_OK).correct
    assert not score(scorer, code.format(beyond) + "\nprint('ok')", SAYS_OK).correct


def test_each_test_has_an_empty_folder_and_none_of_the_trainers_variables(scorer, plain_scorer, monkeypatch, tmp_path):
    monkeypatch.setenv("MADE_UP_KEY", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = "import os\nassert not os.listdir() and 'MADE_UP_KEY' not in os.environ\nopen('left', 'w')\n" + SUM
    assert score(scorer, code, PAIRS).correct and score(plain_scorer, code, PAIRS).correct
    assert not list(tmp_path.iterdir())


def test_there_is_no_network(scorer, plain_scorer):
    needs(scorer, NAMESPACES)
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket\nsocket.create_connection({server.getsockname()})\nprint('ok')"
        assert not score(scorer, code, SAYS_OK).correct
        assert score(plain_scorer, code, SAYS_OK).correct


def test_files_outside_the_folder_cannot_be_changed(scorer, plain_scorer, tmp_path):
    needs(scorer, READ_ONLY)
    (tmp_path / "kept").touch()
    code = f"import os\nos.remove('{tmp_path}/kept')\nprint('ok')"
    assert not score(scorer, code, SAYS_OK).correct
    assert score(plain_scorer, code, SAYS_OK).correct


def is_running(word):
    return any(word in (process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_no_process_outlives_its_test_or_the_scorer():
    word = uuid.uuid4().hex
    sleeper = f"[sys.executable, '-c', 'import time; time.sleep(60)', '{word}']"
    code = f"import subprocess, sys\nchild = subprocess.Popen({sleeper}, start_new_session=True)\n"

    async def close_while_it_runs(scorer):
        scoring = asyncio.create_task(scorer.score(Response(code + "child.wait()", [], "stop", "", SAYS_OK)))
        await asyncio.to_thread(wait_until, lambda: is_running(word))
        scorer.close()
        await asyncio.gather(scoring, return_exceptions=True)

    with started(seconds=30) as scorer:
        needs(scorer, NAMESPACES)
        assert score(scorer, code + "print('ok')", SAYS_OK).correct
        assert not is_running(word)
        asyncio.run(close_while_it_runs(scorer))
    wait_until(lambda: not is_running(word))


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo no daemon >&2; exit 125", "ended with status 125: no daemon"),
        ("exit 0", "ended with status 0"),
        ("echo Welcome", "something other than an answer"),
        ("exec sleep 60", "did not answer"),
    ],
)
def test_a_broken_sandbox_is_a_failure_and_no_wrong_answer(tmp_path, script, cause):
    file = tmp_path / "sandbox.sh"
    file.write_text(f'exec {sys.executable} "$@"')
    args = {"command": ["sh", str(file)], "seconds": 0.1}
    with contextlib.closing(Scorer(RewardConfig("code", args, timeout=0.7, retries=0))) as scorer:
        file.write_text(script)
        with pytest.raises(RewardFailed, match=cause):
            score(scorer, SUM, PAIRS)


def test_a_system_without_namespaces_gets_a_warning_at_the_start_and_a_failure_later(scorer, monkeypatch, caplog):
    needs(scorer, NAMESPACES)
    refusing = [
        (name, source.replace('_call("unshare", ', '_call("unshare", 1 | ')) for name, source in sandbox._SOURCES
    ]
    monkeypatch.setattr(sandbox, "_SOURCES", refusing)  # Linux has no such flag.
    with started() as weaker:
        assert "can use the network" in caplog.text
        assert score(weaker, SUM, PAIRS).correct
    with pytest.raises(RewardFailed, match="unshare: Invalid argument"):
        score(scorer, SUM, PAIRS)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"command": ["/no/such/sandbox"]}, "could not start"),
        ({"command": "docker run"}, "command must be of type"),
        ({"memory_mb": 1}, "Raise `seconds` or `memory_mb`"),
        ({"seconds": 0}, "seconds must be above 0"),
    ],
)
def test_a_sandbox_that_cannot_work_is_refused_at_the_start(args, message):
    with pytest.raises(UserError, match=message):
        started(**args)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "3"}, "no tests in `tests`"),
        ({"tests": "[]", "input_output": '{"inputs": [], "outputs": []}'}, "no tests"),
        ({"tests": ["assert f(1"]}, "in `tests`, a test is not Python"),
        ({"tests": ["f(1) == 2"]}, "asserts nothing"),
        ({"tests": "def verify():\n    assert f(1)"}, "asserts nothing"),
        ({"reward_model": {"ground_truth": "42"}}, "asserts nothing"),
        ({"test": HUMAN_EVAL["test"]}, "no column `entry_point`"),
        ({"test": "def test_it(tmp_path): assert f(1)"}, "only pytest"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
        ({"tests": [{"input": "1", "output": None}]}, "must be text"),
        ({"tests": 3}, "must be Python, or inputs and outputs"),
    ],
)
def test_a_row_without_real_tests_is_refused(scorer, row, message):
    with pytest.raises(UserError, match=message):
        scorer.check_row(row)
    with pytest.raises(RewardFailed, match=message):
        score(scorer, ADD, row)


def test_the_sandbox_is_not_told_the_expected_results():
    row = {"tests": [{"input": "1", "output": "777"}, {"input": "1", "output": "777", "fn_name": "f"}]}
    assert ["777" in str(case.request()) for case in read_cases(row, "")] == [False, False]


@pytest.mark.parametrize(
    ("output", "expected", "passes"),
    [
        ("1  2 \r\n\n3", "1 2\n3\n", True),
        ("0.3333333", "0.333333333", True),
        ("2", "2.0", True),
        ("1 2 3", "1 2\n3", False),
        ("1000000001", "1000000000", False),
        ("0.3334", "0.3333", False),
        ("nan", "0.5", False),
        ("1\n1", "1", False),
        ("", "0", False),
    ],
)
def test_comparing_outputs(output, expected, passes):
    assert Program("", expected).accepts(output) == passes


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\nold\n```\nNo:\n```Python\nnew\n```\nIt prints\n```\n3\n```", "new"),
        ("```cpp\nother\n```\n```\nplain```", "plain"),
        ("```python\ndef f(): ...\n```\nUse it so:\n```python\nf()\n```", "def f(): ..."),
        ("```python\nwhole\n```\nOr:\n```python\ncut off", "whole"),
        ("1. Write\n   ```py\n   a\n   b\n   ```", "a\nb"),
        ("<think>```python\ndraft\n```</think>bare", "bare"),
        ("<think>```python\ndraft\n```</think>\n", ""),
        ("<think>```python\ndraft\n```\nOr perhaps", ""),
        ("```python\ndef f(): ...\n```\n```python\ndef test_f(): ...\n```", "def f(): ..."),
    ],
)
def test_finding_the_code(text, code):
    assert "".join(extract_code(text, "", is_program=False)).strip() == code


def test_a_base_model_may_continue_the_prompts_function(scorer):
    assert asyncio.run(scorer.score(Response("    return a + b\n", [], "stop", "", HUMAN_EVAL))).correct
