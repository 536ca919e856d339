import asyncio
import itertools
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from math_verify import parse, verify

from jaxrl.config import RewardConfig
from jaxrl.rewards.math.verdict import is_correct
from jaxrl.rewards.scoring import RewardFailed, Scorer
from jaxrl.rewards.types import Response, Score

TOWER = r"\boxed{9^{9^{9^{9}}}}"


@pytest.fixture(scope="module")
def scorer():
    scorer = Scorer(RewardConfig())
    yield scorer
    scorer.close()


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("27 - 4 = 23", "23"),
        ("The answer is 23.", "23"),
        ("27 - 4 is **23**, which is the", "23"),
        ("4 - 27 = -23", "-23"),
        ("4-27=\N{MINUS SIGN}23", "-23"),
        ("It costs $1,000.", "1000"),
        ("1000", "1,000"),
        ("25", "025"),
        (r"\boxed{025}", "25"),
        ("51", "51.0"),
        ("0", "0"),
        ("1000", "1e3"),
        ("-12345.25", "\N{MINUS SIGN}12,345.25"),
        ("1000", "1\N{NO-BREAK SPACE}000"),
        ("25", "\uff12\uff15"),
        (r"\boxed{\$65}", r"\$65"),
        ("A guess: the answer is B.", "B"),
        ("It is 3/4", "0.75"),
        (r"So $x = -\dfrac{3}{4}$.", r"-\frac34"),
        ("25%", "25"),
        ("The area is 12 cm^2.", "12"),
        (r"$90^\circ$", r"90^\circ"),
        (r"\boxed{3} no, \boxed{\frac{1}{2}} after 7 tries", "0.5"),
        (r"\boxed{4}. Or is it \boxed{5", "4"),
        (r"$\boxed{1}$ and $\boxed{-2}$", "-2, 1"),
        (r"The answer is $1 + x^2$.", "x^2+1"),
        (r"2\sqrt{3}", r"2\sqrt{3}"),
        (r"\boxed{(3, 4)}", "$(3,4)$"),
        ("7", r"Add them to get $\boxed{7}$."),
    ],
)
def test_right(scorer, score_all, text, label):
    assert score_all(scorer, [(text, label)]) == [Score(1.0, True, {})]


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("27 - 4", "23"),
        ("The answer is $27 - 4$.", "23"),
        ("What is 6 * 7?", "42"),
        ("92/4", "23"),
        ("1/4 + 1/2", r"\frac{3}{4}"),
        ("23, or maybe 24", "23"),
        ("4 - 27 = 23", "-23"),
        ("-23", "23"),
        ("27-4", "-4"),
        ("123", "23"),
        ("A guess: the answer is B.", "A"),
        ("2.3", "3"),
        ("3/4", "4"),
        ("1/0", "0"),
        (r"$2\sqrt{3}$", "3"),
        (r"3\pi", "3"),
        (r"\boxed{22}, not 23", "23"),
        (r"\boxed{22} or \boxed{23}", "23"),
        (r"\boxed{}", "0"),
        ("", "0"),
        ("9" * 5000, "9"),
        ("\ud83d", "1"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_wrong(scorer, score_all, text, label):
    assert score_all(scorer, [(text, label)]) == [Score(0.0, False, {})]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


FRACTIONS = ["2", "-2", "0", "-0", r"\frac{4}{2}", r"-\dfrac{6}{3}", r"\frac{1}{3}", r"\tfrac{2}{6}", r"-\frac{1}{3}"]
FRACTIONS += [r"\frac{0}{5}", r"\frac{1}{0}", r"\frac{33}{100}"]
SURDS = [r"\sqrt{8}", r"2\sqrt{2}", r"-2 \sqrt{2}", r"2\sqrt{3}", r"\frac{\sqrt{32}}{2}", r"-\dfrac{6\sqrt{2}}{3}"]
SURDS += [r"\frac{\sqrt{2}}{2}", r"2\sqrt2", r"\sqrt{4}", "2"]


@pytest.mark.parametrize("forms", [FRACTIONS, SURDS], ids=["fractions", "surds"])
def test_forms_that_skip_the_parser_get_the_verdict_of_math_verify(forms):
    for guess, label in itertools.product(forms, forms):
        parsed = (parse(rf"\boxed{{{form}}}", parsing_timeout=None) for form in (label, guess))
        assert is_correct(rf"\boxed{{{guess}}}", label) == verify(*parsed, timeout_seconds=None), (guess, label)


def test_agrees_with_the_gsm8k_labels(scorer, score_all, shared_data):
    outputs = [
        (output["solution"], row["ground_truth"].rpartition("A: ")[2], output["is_correct"])
        for row in read(shared_data / "gsm8k/example_model_solutions.jsonl")
        for output in row.values()
        if isinstance(output, dict)
    ]
    scores = score_all(scorer, [(text, label) for text, label, _ in outputs])
    agreed = sum(score.correct == expected for score, (_, _, expected) in zip(scores, outputs, strict=True))
    print(f"agrees on {agreed} of {len(outputs)}")
    assert len(outputs) == 5276
    assert agreed / len(outputs) >= 0.995


def test_accepts_every_math_solution_and_no_neighbours(scorer, score_all, shared_data):
    rows = read(shared_data / "math500/test.jsonl")
    scores = score_all(scorer, [(row["solution"], row["answer"]) for row in rows])
    assert [row["answer"] for row, score in zip(rows, scores, strict=True) if not score.correct] == []
    assert len(rows) == 500
    whole = [row for row in rows if row["answer"].isdigit()]
    scores = score_all(scorer, [(row["solution"], str(int(row["answer"]) + 1)) for row in whole])
    print(f"accepts {sum(score.correct for score in scores)} of {len(whole)} labels that are off by one")
    assert not any(score.correct for score in scores)


def test_from_a_thread_a_power_tower_fails_and_the_next_answer_is_graded(score_all):
    # The time-out is shorter than a worker's start, and than the second answer's wait in the queue.
    scorer = Scorer(RewardConfig(timeout=0.7, retries=0))
    with ThreadPoolExecutor(1) as thread:
        tower, right = thread.submit(score_all, scorer, [(TOWER, "1"), ("23", "23")]).result()
    scorer.close()
    assert isinstance(tower, RewardFailed)
    assert "timed out" in str(tower)
    assert right.correct


def test_a_cancelled_verdict_does_not_reach_the_next_caller(scorer, score_all):
    score_all(scorer, [("1", "1")])
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(scorer.score(Response(TOWER, [], "stop", "1", {})), 0.2))
    assert [score.correct for score in score_all(scorer, [("2", "2"), ("2", "3")])] == [True, False]


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_busy_worker_is_light_and_dies_with_its_parent(tmp_path):
    script = tmp_path / "parent.py"
    script.write_text(f"""
import asyncio, psutil
from jaxrl.config import RewardConfig
from jaxrl.rewards.scoring import Scorer
from jaxrl.rewards.types import Response
scorer = Scorer(RewardConfig(timeout=60))
asyncio.run(scorer.score(Response("1", [], "stop", "1", {{}})))
print(psutil.Process().children()[0].pid, flush=True)
asyncio.run(scorer.score(Response({TOWER!r}, [], "stop", "1", {{}})))
""")
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as parent:
        try:
            worker = int(parent.stdout.readline())
            time.sleep(0.5)
            libraries = Path(f"/proc/{worker}/maps").read_text()
        finally:
            parent.send_signal(signal.SIGKILL)
    assert not any(f"/{name}/" in libraries for name in ("jaxlib", "torch", "tokenizers"))
    deadline = time.monotonic() + 5
    while running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running(worker)
