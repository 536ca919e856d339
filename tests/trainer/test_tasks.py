"""A whole run of a mixture, with episodes that know their reward."""

import itertools

import pytest

import jaxrl
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from tests import tiny_runs


async def scored_by_itself(sampler, problem):
    sequence = await sampler.generate(problem.tokens, 2)
    sequence = await sampler.extend(sequence, [5], 2)
    if problem.row["question"] == "3":
        return sequence, float("nan")
    return [sequence], {"turn_rewards": [sequence.response[0] / 100, 1], "first": int(sequence.response[0])}


async def leaves_a_note(sampler, problem):
    problem.row.setdefault("notes", [])
    sequence = await sampler.generate(problem.tokens)
    problem.row["notes"].append(int(sequence.response[0]))
    return sequence


def reads_the_note(response):
    (note,) = response.row["notes"]
    return {"reward": note, "first": response.tokens[0], "group": response.group, "sample": response.sample}


def test_each_task_has_its_own_data_episode_reward_and_length(tiny_folder, task, tmp_path):
    changes = {"steps": 4, "algorithm__dynamic_sampling": False, "algorithm__overlong_buffer": 2, "eval__every": 0}
    changes |= {"data__max_prompt_tokens": 25, "eval__max_problems": 3, "curriculum__enabled": True}
    config = load_config("dapo", tiny_runs.flags(tiny_folder, task, tmp_path, **changes)[1:])
    config.tasks = {
        "plain": {"weight": 2, "max_new_tokens": 3},
        "game": {
            "train": lambda seed: {"question": str(seed)},
            "eval": "",
            "episode": scored_by_itself,
            "reward": "math",
        },
        "notes": {"episode": leaves_a_note, "reward": reads_the_note},
    }
    config.eval.sets = {"short": {"source": str(task / "test.csv"), "max_new_tokens": 1, "reward": lambda _: 7}}
    with tiny_runs.on_devices(1):
        with jaxrl.open_run(config) as run:
            while run.step < config.steps:
                run.update(run.collect())
            lines = run.metrics()
            pass_rates = run.pass_rates("notes")
        config.tasks["more"] = {}
        with pytest.raises(UserError, match="the names in `tasks`"):
            jaxrl.train(config)

    records = list(itertools.chain(*map(tiny_runs.lines, sorted((tmp_path / "trajectories").iterdir()))))
    of = {name: [record for record in records if record["task"] == name] for name in ("plain", "game", "notes")}
    assert max(record["length"] for record in of["plain"]) == 3 < max(record["length"] for record in of["notes"])
    for record in of["notes"]:
        assert record["parts"] == {"first": record["reward"], "group": record["draw"], "sample": record["sample"]}
    assert pass_rates.keys() == {record["row"] for record in of["notes"]}
    for record in of["game"]:
        if record["row"] == 3:
            assert "scored_by_itself returned a bad reward" in record["error"]
        else:
            assert record["turn_rewards"] == [record["parts"]["first"] / 100, 1]
            assert record["reward"] == sum(record["turn_rewards"])

    for line, name in itertools.product(lines[1:], of):
        own = [record for record in of[name] if record["step"] == line["step"]]
        rewards = [record["reward"] for record in own if "reward" in record]
        assert line[f"task/{name}/reward"] == (pytest.approx(sum(rewards) / len(rewards)) if rewards else None)
        assert line[f"task/{name}/groups"] == sum(record["status"] == "trained" for record in own) / 8
    last = lines[-1]
    assert (last["eval/short/reward_mean"], last["eval/short/length"]) == (7, 1)
    assert "task/game/eval_accuracy" not in last
    by_weight = (2 * last["task/plain/eval_accuracy"] + last["task/notes/eval_accuracy"]) / 3
    assert last["eval/accuracy"] == pytest.approx(by_weight)
    assert "curriculum/skipped" in last
