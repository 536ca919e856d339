"""`weighted`, `by_column`, `episode` and `group`, alone and nested."""

import asyncio
import contextlib
import json
import os

import pytest

from jaxrl.config import RewardConfig
from jaxrl.errors import UserError
from jaxrl.rewards.building import user_files
from jaxrl.rewards.grade import grade_file
from jaxrl.rewards.scoring import RewardFailed, Scorer
from jaxrl.rewards.types import Response, Score


def started(name, args, **settings):
    """By default in this process, which starts quickly."""
    return contextlib.closing(Scorer(RewardConfig(name, args, **{"workers": 0, "retries": 0, **settings})))


def response(text="", answer="", row=None, **fields):
    return Response(text, [], "stop", answer, row or {}, **fields)


def score(scorer, *args, **fields):
    return asyncio.run(scorer.score(response(*args, **fields)))


def length(response, unit=1):
    return {"reward": len(response.text) / unit, "correct": len(response.text) < 10, "words": 2}


def rank(responses):
    return [sum(len(other.text) < len(each.text) for other in responses) for each in responses]


def test_a_weighted_sum_logs_each_part_unweighted():
    parts = {"answer": "dapo_math", "length": {"name": length, "args": {"unit": 2}, "weight": -0.25}}
    with started("weighted", {"parts": parts}) as scorer:
        assert score(scorer, "Answer: 23", "23") == Score(-0.25, True, {"answer": 1, "length": 5, "length/words": 2})
        assert (scorer.needs_answer, scorer.needs_group, scorer.uses_episode_score) == (True, False, False)
        assert scorer.check_row is None


@pytest.mark.parametrize(
    ("weight", "correct", "expected"),
    [(2, None, True), (1, None, False), (0.5, None, False), (0.5, "right", True), (2, ["right", "wrong"], False)],
)
def test_the_heaviest_parts_decide_what_is_correct_unless_others_are_named(weight, correct, expected):
    parts = {"wrong": lambda _: 0, "right": {"name": lambda _: 1, "weight": weight}}
    with started("weighted", {"parts": parts, "correct": correct}) as scorer:
        assert score(scorer).correct == expected


def test_the_episodes_own_score_is_a_part_with_its_turns():
    parts = {"game": {"name": "episode", "weight": 2}, "style": lambda _: {"turn_rewards": [0.5, 0]}}
    with started("weighted", {"parts": parts}) as scorer:
        assert scorer.uses_episode_score and not scorer.needs_answer
        own = Score(3, True, {"moves": 2}, (1, 2))
        assert score(scorer, episode_score=own) == Score(
            6.5, True, {"game": 3, "game/moves": 2, "style": 0.5}, (2.5, 4)
        )
        with pytest.raises(RewardFailed, match="returned no reward"):
            score(scorer)
        with pytest.raises(RewardFailed, match="1 from `game`, 2 from `style`"):
            score(scorer, episode_score=Score(3, True, {}, (3,)))


def test_a_failing_part_is_retried_alone_and_leaves_no_score():
    calls = []
    parts = {
        "good": lambda _: calls.append("good") or 1,
        "bad": {"name": lambda _: calls.append("bad") or 1 / 0, "retries": 2},
    }
    with started("weighted", {"parts": parts}) as scorer, pytest.raises(RewardFailed, match="ZeroDivisionError"):
        score(scorer)
    assert sorted(calls) == ["bad", "bad", "bad", "good"]


def test_a_column_chooses_the_reward_and_unknown_values_are_refused():
    with started("by_column", {"rewards": {"gsm8k": "dapo_math", 7: length}}) as scorer:
        assert score(scorer, "Answer: 4", "4", {"data_source": "gsm8k"}) == Score(1, True, {"data_source/gsm8k": 1})
        assert score(scorer, "abc", "", {"Data Source": 7.0}) == Score(3, True, {"words": 2, "data_source/7": 3})
        scorer.check_row({"data_source": "gsm8k"})
        with pytest.raises(UserError, match=r"`data_source` 'aime'\. by_column has 'gsm8k', '7'"):
            scorer.check_row({"data_source": "aime"})
        with pytest.raises(UserError, match="no column `data_source`"):
            scorer.check_row({"prompt": ""})
        with pytest.raises(RewardFailed, match="'aime'"):
            score(scorer, row={"data_source": "aime"})


def test_maths_among_other_choices_reads_its_label_as_it_does_alone():
    with started("by_column", {"rewards": {"sums": "dapo_math"}, "column": "info.kind", "default": length}) as scorer:
        assert not scorer.needs_answer and scorer.check_row is None
        row = {"info": {"kind": "sums"}}
        assert score(scorer, "Answer: 4", '["4"]', row).correct
        assert score(scorer, "Answer: [1,2]", "[1, 2]", row).correct
        for label in ("", "N/A", "[]"):
            with pytest.raises(RewardFailed, match="the label is empty"):
                score(scorer, "Answer: 4", label, row)
        assert score(scorer, "ab").parts["info.kind/default"] == 2


def test_a_group_reward_nests_and_scores_keep_their_order():
    ranked = {"name": "weighted", "args": {"parts": {"rank": {"name": "group", "args": {"name": rank}}, "n": length}}}
    with started("by_column", {"rewards": {"a": ranked, "b": length}}) as scorer:
        assert scorer.needs_group
        group = [response(text, row={"data_source": text[0]}) for text in ("a" * 5, "b" * 9, "a", "a" * 3)]
        assert [each.reward for each in asyncio.run(scorer.score_group(group))] == [5 + 2, 9, 1 + 0, 3 + 1]


@pytest.mark.parametrize("result", [1.0, [1.0], {0: 1, 1: 1}, "ab", [1, None], [1, float("nan")]])
def test_a_bad_result_fails_the_whole_group(result):
    with started("group", {"name": lambda _: result}) as scorer, pytest.raises(RewardFailed, match="got"):
        asyncio.run(scorer.score_group([response(), response()]))


def test_a_function_named_twice_is_loaded_once_and_a_group_runs_in_a_worker(tmp_path):
    (tmp_path / "r.py").write_text(
        f"import os\nopen('{tmp_path}/loads', 'a').write('x')\nCALLS = []\n"
        "async def rank(responses, scale):\n    CALLS.append(1)\n"
        "    return [{'reward': scale * r.sample, 'calls': len(CALLS), 'pid': os.getpid()} for r in responses]"
    )
    entry = json.dumps({"name": "group", "args": {"name": f"{tmp_path}/r.py:rank", "args": {"scale": 10}}})
    args = {"rewards": {"a": json.loads(entry), "b": json.loads(entry)}}
    assert user_files(RewardConfig("by_column", args)) == {tmp_path / "r.py"}
    with started("by_column", args, workers=None) as scorer:
        for calls, source in enumerate("ab", 1):
            group = [response(row={"data_source": source}, sample=sample) for sample in range(2)]
            scores = asyncio.run(scorer.score_group(group))
            assert [(each.reward, each.parts["calls"]) for each in scores] == [(0, calls), (10, calls)]
            assert scores[0].parts["pid"] != os.getpid()
    assert (tmp_path / "loads").read_text() == "x"


def test_two_functions_of_one_file_share_its_state(tmp_path):
    (tmp_path / "r.py").write_text("SEEN = []\nnote = lambda r: SEEN.append(1) or 0\ncount = lambda r: len(SEEN)")
    rewards = {name: f"{tmp_path}/r.py:{name}" for name in ("note", "count")}
    with started("by_column", {"rewards": rewards}, workers=None) as scorer:
        assert [score(scorer, row={"data_source": name}).reward for name in ("note", "note", "count")] == [0, 0, 2]


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("weighted", {}, "needs `parts`"),
        ("weighted", {"math": 1}, "no argument `math`. It takes parts, correct"),
        ("weighted", {"parts": ["math"]}, "parts must be of type dict"),
        ("weighted", {"parts": {"math": 0.5}}, "parts.math.name must be a name or a callable"),
        ("weighted", {"parts": {"a": {"weight": 1}}}, "parts.a needs a `name`"),
        ("weighted", {"parts": {"a": {"name": "math", "wieght": 1}}}, "parts.a has no key `wieght`"),
        ("weighted", {"parts": {"a": {"name": "math", "weight": "1"}}}, "parts.a.weight must be a finite number"),
        ("weighted", {"parts": {"a": {"name": "math", "timeout": 0}}}, "parts.a.timeout must be above 0"),
        ("weighted", {"parts": {"correct": "math"}}, "cannot be called 'correct'"),
        ("weighted", {"parts": {"a": "math"}, "correct": "b"}, r"some of its parts \(a\)"),
        ("by_column", {"rewards": {"a": {"name": "weighted", "args": {"parts": {"b": "m"}}}}}, "a: parts.b: Unknown"),
        ("by_column", {"rewards": {"a": "math"}, "default": "gone.py:f"}, "default: Cannot load"),
        ("group", {}, "group needs a `name`"),
        ("group", {"name": "math"}, "your function of a list"),
        ("group", {"name": rank, "args": {"k": 1}}, "unexpected keyword argument 'k'"),
        ("episode", {"k": 1}, "takes no arguments"),
    ],
)
def test_bad_arguments_are_refused_at_once_by_their_place(name, args, message):
    with pytest.raises(UserError, match=message):
        started(name, args)


def grade(tmp_path, capsys, rows, name, args=None):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    grade_file(str(tmp_path / "rows.jsonl"), RewardConfig(name, args or {}, workers=0, concurrency=1, retries=0))
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_grading_gathers_groups_from_anywhere_in_the_file(tmp_path, capsys):
    rows = [{"response": "x" * index, "group": f"g{index % 7}"} for index in range(21)]
    lines = grade(tmp_path, capsys, rows, "group", {"name": rank})
    assert [line["reward"] for line in lines] == [index // 7 for index in range(21)]
    fails_one = {"name": lambda group: [1 / each.group + each.sample for each in group]}
    lines = grade(tmp_path, capsys, rows, "group", fails_one)
    assert [index for index, line in enumerate(lines) if "error" in line] == [0, 7, 14]
    assert [line["reward"] for line in lines[1::7]] == [1, 2, 3]
    with pytest.raises(UserError, match="no column `group` or `draw`"):
        grade(tmp_path, capsys, [{"response": "a"}], "group", {"name": rank})


ASKED = {"role": "user", "content": "Q"}
SAID = {"role": "assistant", "content": "A"}
CALLED = [{"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}, {"role": "tool", "content": "4"}]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"response": "A"}, [SAID]),
        ({"response": "A", "question": "Q", "messages": 3}, [ASKED, SAID]),
        ({"response": "A", "messages": json.dumps([ASKED])}, [ASKED, SAID]),
        ({"response": "A", "prompt": [ASKED], "messages": [*CALLED, SAID]}, [ASKED, *CALLED, SAID]),
        ({"messages": [ASKED, *CALLED, SAID], "question": "other"}, [ASKED, *CALLED, SAID]),
    ],
)
def test_grading_gives_the_reward_the_whole_conversation(tmp_path, capsys, row, messages):
    seen = []
    grade(tmp_path, capsys, [row | {"task": "t"}], lambda response: seen.append(response) or 1)
    assert (seen[0].messages, seen[0].text, seen[0].task) == (messages, "A", "t")


def test_grading_checks_every_row_first_and_reads_an_episodes_score(tmp_path, capsys):
    rows = [{"response": "", "data_source": source, "episode_score": {"turn_rewards": [1, 2]}} for source in "ab"]
    with pytest.raises(UserError, match="line 2: no reward for `data_source` 'b'"):
        grade(tmp_path, capsys, rows, "by_column", {"rewards": {"a": "episode"}})
    assert grade(tmp_path, capsys, rows[:1], "episode") == [{"correct": True, "reward": 3, "turn_rewards": [1, 2]}]
