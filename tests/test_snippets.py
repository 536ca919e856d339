"""The manual's Python does what its pages say. tests/manual.py says what a new snippet needs."""

import ast
import asyncio
import contextlib
import json
import math
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxrl import cli, flags
from jaxrl.checks import check_config
from jaxrl.config import RewardConfig
from jaxrl.data.generated import held_out_rows
from jaxrl.rewards.scoring import Scorer
from jaxrl.rewards.types import Response, Score
from jaxrl.rollout.episodes import episode_kind
from tests import tiny_runs
from tests.manual import ROOT, SNIPPETS, find_snippets, run_snippet, write_snippet
from tests.rollout import chatting
from tests.snippet_faults import faults

END = "<|im_end|>"


def asserts(snippet):
    return not snippet.is_excused and any(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(snippet.code)))


def untested(snippets):
    tests = "".join(file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"""["']([\w/-]+\.md[:#][\w.-]+)["']""", tests))
    return [name for name, each in snippets.items() if not (each.is_excused or asserts(each) or name in named)]


def skip_without_atari(snippet):
    if "gymnasium" in snippet.code:
        pytest.importorskip("gymnasium", reason="needs the atari extra")


def test_every_snippet_is_run_or_says_why_not():
    assert untested(SNIPPETS) == [], "see tests/manual.py"


def test_a_new_snippet_that_nothing_runs_would_be_found():
    codes = ["x = 1", "assert x", "# mine.py\nx = 'assert'", "x = 2"]
    page = "# A title\n" + "".join(f"```python\n{code}\n```\n" for code in codes)
    page += "<!-- not run: needs a pod -->\n```python\nx = 3\n```\n```py\nx = 4\n```\n"
    names = [f"new.md{name}" for name in ("#a-title", ":mine.py", "#a-title-3", "#a-title-5")]
    assert untested(find_snippets({"new.md": page})) == names


@pytest.mark.parametrize("name", SNIPPETS)
def test_imports_names_and_settings_exist(name):
    skip_without_atari(SNIPPETS[name])
    assert faults(SNIPPETS[name].code) == []


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("import jaxrl.nothing", "jaxrl.nothing does not exist"),
        ("from jaxrl import nothing", "jaxrl.nothing does not exist"),
        ("import jaxrl\ndef f(c): jaxrl.trian(c)", "jaxrl.trian does not exist"),
        ("import jaxrl\njaxrl.train(None, fast=True)", "unexpected keyword argument 'fast'"),
        ("def f(): return np.ones(1)", "np is not defined"),
        ("def f(config): config.rollout.top_q = 1", "no setting rollout.top_q"),
        ("from jaxrl.flags import load_config\nload_config('grpo', ['--config.step=1'])", "step"),
    ],
)
def test_a_wrong_snippet_would_be_found(code, fault):
    (found,) = faults(code)
    assert fault in found


@pytest.mark.parametrize("name", [name for name, snippet in SNIPPETS.items() if asserts(snippet)])
def test_a_snippets_own_assertions_hold(name, tmp_path, monkeypatch):
    skip_without_atari(SNIPPETS[name])
    monkeypatch.chdir(tmp_path)
    run_snippet(name, tmp_path)


def response(text, answer="23", row=None, **more):
    return Response(text, list(text.encode()), "stop", answer, row or {}, **more)


def score(settings, *responses):
    """Scores a group as a run does, but in this process."""
    settings.workers = 0
    with contextlib.closing(Scorer(settings)) as scorer:
        return asyncio.run(scorer.score_group(responses))


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    """Loading a user's file puts its folder on the path."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "my_rewards", raising=False)


@pytest.mark.parametrize(
    ("name", "function", "answer", "expected"),
    [
        ("README.md:my_reward.py", "score", "23", {"It is 23.\n": Score(1, True, {}), "123": Score(0, False, {})}),
        ("docs/tutorial.md:spelling.py", "reward", "niar", {"NIAR!": Score(1, True, {}), "rain": Score(0, False, {})}),
        (
            "docs/rewards.md:brevity.py",
            "reward",
            "23",
            {"23": Score(0.998, True, {"cost": 0.002}), "24": Score(-0.002, False, {"cost": 0.002})},
        ),
    ],
)
def test_the_plain_rewards(name, function, answer, expected, tmp_path):
    settings = RewardConfig(name=f"{write_snippet(name, tmp_path)}:{function}")
    assert score(settings, *(response(text, answer) for text in expected)) == list(expected.values())


def test_the_reward_over_a_group_pays_the_shortest_right_answer(tmp_path):
    file = write_snippet("docs/combining-rewards.md:shortest.py", tmp_path)
    settings = RewardConfig(name="group", args={"name": f"{file}:rank", "args": {"bonus": 0.2}})
    for texts, rewards in {("It is 23", "2", "23"): [1, 0, 1.2], ("1", "2"): [0, 0]}.items():
        group = [response(text, sample=sample) for sample, text in enumerate(texts)]
        assert [each.reward for each in score(settings, *group)] == rewards


def test_the_rewards_that_a_config_holds(tmp_path):
    config = run_snippet("docs/rewards.md#your-own-function", tmp_path)["config"]
    assert [each.reward for each in score(config.reward, response("So 23."), response("24"))] == [1, 0]
    config = run_snippet("docs/combining-rewards.md#the-episodes-own-reward", tmp_path)["config"]
    (scored,) = score(config.reward, response("four", episode_score=Score(1, True, {})))
    assert scored.reward == pytest.approx(0.996) and scored.correct


def test_the_real_sandbox_runs_a_solution_and_hides_our_files(tmp_path):
    config = run_snippet("docs/code.md#a-real-sandbox", tmp_path)["config"]
    command = config.reward.args["command"]
    if not shutil.which("bwrap") or subprocess.run([*command, "-c", ""], capture_output=True).returncode:
        pytest.skip("needs bubblewrap, user namespaces and /usr/bin/python3")
    solution = f"```python\nimport os\nprint(os.path.exists({str(tmp_path)!r}))\n```"
    rows = [{"tests": [{"input": "", "output": seen}]} for seen in ("False", "True")]
    assert [each.correct for each in score(config.reward, *(response(solution, "", row) for row in rows))] == [1, 0]


VERL_AND_TRL = """
import numpy as np

def compute_score(data_source, solution_str, ground_truth, extra_info):
    assert (data_source, ground_truth, extra_info) == ("sums", {"target": [23]}, {"index": 4})
    return {
        "formatted": {"score": 0.1, "acc": False, "format": 1, "pred": "24"},
        "right but long": {"score": np.float32(-0.5), "acc": np.True_, "pred": np.str_("23"), "time": float("nan")},
        "half": {"score": 0.5, "acc": 0.5, "pred": None},
        "no acc": {"score": 1, "tests": 3},
        "plain": 0.0,
    }[solution_str]

def reward_func(prompts, completions, completion_ids, answer, **kwargs):
    assert completion_ids == [list(b"23")] and answer == [23]
    return [1.0 if completions == ["23"] else 2.0 * (completions == [[{"role": "assistant", "content": "23"}]])]
"""


def test_a_reward_from_verl_keeps_its_accuracy_and_its_other_numbers(tmp_path, capsys):
    (tmp_path / "my_rewards.py").write_text(VERL_AND_TRL)
    file = write_snippet("docs/migrating.md:ported.py", tmp_path)
    expected = {
        "formatted": {"correct": False, "reward": 0.1, "score": 0.1, "acc": 0, "format": 1},
        "right but long": {"correct": True, "reward": -0.5, "score": -0.5, "acc": 1},
        "half": {"correct": False, "reward": 0.5, "score": 0.5, "acc": 0.5},
        "no acc": {"correct": True, "reward": 1, "score": 1, "tests": 3},
        "plain": {"correct": False, "reward": 0},
    }
    row = {"data_source": "sums", "reward_model": {"ground_truth": {"target": [23]}}, "extra_info": {"index": 4}}
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(row | {"response": text}) for text in expected))
    assert cli.main(["grade", str(tmp_path / "rows.jsonl"), f"--reward={file}:from_verl", "--workers=0"]) == 0
    printed = capsys.readouterr()
    assert list(map(json.loads, printed.out.splitlines())) == list(expected.values())
    assert "2 of 5 correct" in printed.err


def test_a_reward_from_trl_gets_text_or_messages_as_its_prompt_is(tmp_path):
    (tmp_path / "my_rewards.py").write_text(VERL_AND_TRL)
    settings = RewardConfig(name=f"{write_snippet('docs/migrating.md:ported.py', tmp_path)}:from_trl")
    rows = [{"prompt": prompt, "answer": 23} for prompt in ("27 - 4", [{"role": "user", "content": "27 - 4"}])]
    assert [each.reward for each in score(settings, *(response("23", row=row) for row in rows))] == [1, 2]


@pytest.fixture(scope="module")
def chat():
    return chatting.make_chat()


def play(episode, chat, *turns, answer="", tools=(), **row):
    """Runs an episode on a model that writes `turns`. Returns what it returns."""
    messages = [{"role": "user", "content": "Go."}]
    tokens = np.array(chat.prompt_tokens(messages, []), np.int32)
    problem = SimpleNamespace(tokens=tokens, answer=answer, row=row, messages=messages, tools=tools)
    return asyncio.run(episode(chatting.turns_of(chat, chatting.Saying(chat, *turns)), problem))


def built_in(name, **arguments):
    config = flags.load_config("grpo")
    config.rollout.episode = name
    config.rollout.episode_args = arguments
    return episode_kind(config)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>{END}"


def test_the_second_look_reminds_only_a_model_that_boxed_nothing(chat, tmp_path):
    episode = run_snippet("docs/episodes.md:second_look.py", tmp_path)["episode"]
    reminded = chatting.whole_text(chat, play(episode, chat, f"23{END}", f"\\boxed{{23}}{END}"))
    assert re.search(r"23.*Check that, then box the answer.*\\boxed", reminded)
    assert "Check" not in chatting.whole_text(chat, play(episode, chat, f"\\boxed{{23}}{END}"))


def test_the_tools_answer_the_models_calls(chat, tmp_path):
    kind = built_in("tools", tools=[f"{write_snippet('docs/episodes.md:shop.py', tmp_path)}:price"])
    trajectory = play(kind.load(), chat, call("price", item="pear", count=3), f"12{END}", tools=kind.tool_schemas())
    assert 'tool {"total": 12}' in chatting.whole_text(chat, trajectory.sequences[0])

    episode = run_snippet("docs/episodes.md:notebook.py", tmp_path)["episode"]
    text = chatting.whole_text(chat, play(episode, chat, call("read", page=1), f"Done{END}", pages=["one", "two"]))
    assert re.search("Reads a page of the notebook.*tool two.*Done", text)


def test_the_search_gives_its_result_outside_the_loss(chat, tmp_path):
    episode = run_snippet("docs/episodes.md:search.py", tmp_path)["episode"]
    sequence = play(episode, chat, "<search>Ada</search> and on", f"No idea{END}")
    assert chatting.whole_text(chat, sequence).endswith(f"</search><result>Nothing.</result>No idea{END}")
    assert chatting.trained_text(chat, sequence) == f"<search>Ada</search>No idea{END}"


def test_the_guessing_episode_rewards_each_turn(chat, tmp_path):
    episode = run_snippet("docs/tasks.md:guessing.py", tmp_path)["episode"]
    results = [play(episode, chat, *(guess + END for guess in guesses), answer="7")[1] for guesses in ("7", "37", "34")]
    assert results == [
        {"turn_rewards": [1], "guesses": 1},
        {"turn_rewards": [-0.1, 1], "correct": True, "guesses": 2},
        {"turn_rewards": [-0.1, 0], "correct": False, "guesses": 2},
    ]


def test_the_environment_can_be_won_by_following_its_hints(chat, tmp_path):
    async def guess(prompt):
        return str(5 + prompt.count("Higher.") - prompt.count("Lower.")) + END

    kind = built_in("environment", make=f"{write_snippet('docs/environments.md:guess.py', tmp_path)}:Guess")
    result = play(kind.load(), chat, f"Hm{END}", guess).score
    first, *misses, last = result.turn_rewards
    assert (first, set(misses), last, result.correct) == (-0.2, {-0.1}, 1, True)


def test_the_agents_reach_the_model_and_give_the_reward(chat, tmp_path, monkeypatch):
    pytest.importorskip("openai")
    episode = run_snippet("docs/agents.md:greeter.py", tmp_path)["episode"]
    (sequence,), reward = play(episode, chat, f"Hi!{END}")
    assert (chatting.trained_text(chat, sequence), reward) == (f"Hi!{END}", 1)
    assert play(episode, chat, f"No.{END}")[1] == 0

    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent").write_text(f"#!{sys.executable} -I\n{AGENT}")
    (tmp_path / "agent").chmod(0o755)
    episode = run_snippet("docs/agents.md:program.py", tmp_path)["episode"]
    (sequence,), reward = play(episode, chat, f"23{END}", question="27 - 4?")
    assert re.search(r"27 - 4\?.*23", chatting.whole_text(chat, sequence)) and reward == 1
    assert play(episode, chat, f"24{END}", question="27 - 4?")[1] == 0


AGENT = """
import json, os, sys, urllib.request

body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": sys.argv[1]}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
sys.exit(reply["choices"][0]["message"]["content"] != "23")
"""


def test_the_objective_follows_the_advantage_and_resists_moving(tmp_path):
    objective = run_snippet("docs/algorithm.md:squared.py", tmp_path)["objective"]

    def loss(logprobs):
        return objective(SimpleNamespace(logprobs=logprobs, old_logprobs=-1.0, advantages=2.0), penalty=0.5)["loss"]

    assert jax.jit(jax.grad(loss))(-0.5) == pytest.approx(-2 * math.exp(0.5) + 0.5)


def test_the_rows_are_right(tmp_path):
    rows = held_out_rows(f"{write_snippet('docs/tasks.md:products.py', tmp_path)}:row", 20)
    assert len({row["question"] for row in rows}) > 15
    assert all(math.prod(map(int, re.findall(r"\d+", row["question"]))) == row["answer"] for row in rows)
    config = run_snippet("docs/data.md#rows-in-memory", tmp_path)["config"]
    check_config(config)
    assert len(config.data.train) == 40 and config.data.train[0] == {"question": "What is 10 - 4?", "answer": 6}


def test_the_recipes_load_with_their_changes(tmp_path):
    config = flags.load_config(str(write_snippet("docs/recipes.md:my_recipe.py", tmp_path)))
    assert config.algorithm.advantage == "leave_one_out" and "Qwen2.5-3B" in config.model.path
    config = flags.load_config(str(write_snippet("docs/tpu.md:fleet.py", tmp_path)))
    assert config.rollout.engine == "sglang" and config.rollout.urls_file.startswith(f"{config.run_dir}/servers/")


@pytest.fixture
def on_a_tiny_model(tiny_folder, tmp_path, monkeypatch):
    load_config = flags.load_config
    small = [f"--config.model.path={tiny_folder}", "--config.steps=1", "--config.rollout.slots=8"]
    monkeypatch.setattr(flags, "load_config", lambda name, overrides=(): load_config(name, [*overrides, *small]))
    monkeypatch.chdir(tmp_path)
    with tiny_runs.on_devices(1):
        yield


def test_the_tutorials_script_trains(on_a_tiny_model, tmp_path, capsys):
    run_snippet("docs/tutorial.md#4-do-the-same-from-python", tmp_path)
    records = tiny_runs.lines(tmp_path / "runs/python/trajectories/step_000001.jsonl")
    assert float(capsys.readouterr().out) == np.mean([each["answer"] in each["response"] for each in records])
    assert len(tiny_runs.lines(tmp_path / "runs/python/evaluations/step_000001.jsonl")) >= 20


def test_the_apis_script_and_its_own_loop_train_alike(on_a_tiny_model, tmp_path):
    script = run_snippet("docs/api.md#training", tmp_path)
    assert [line["step"] for line in script["lines"] if "eval/accuracy" in line] == [0, 1]
    script["config"].run_dir = "runs/loop"
    run_snippet("docs/api.md#a-loop-of-your-own", tmp_path)["train"](script["config"])
    assert tiny_runs.metrics(tmp_path / "runs/loop") == tiny_runs.metrics(tmp_path / "runs/mine")
