"""The commands, as a user runs them, on a tiny model."""

import json
import shutil
from collections import Counter

import jax
import numpy as np
import pytest

from jaxrl import cli
from jaxrl.models.transformer import Rows
from jaxrl.runs.run_folder import RunFolder
from jaxrl.telemetry.compiles import CompileCounter
from tests import tiny, tiny_runs


@pytest.fixture(scope="module", autouse=True)
def two_devices():
    with tiny_runs.on_devices(2):
        yield


@pytest.fixture(scope="module")
def run(tiny_folder, task):
    return lambda run_dir, *more, command="train", **changes: cli.main(
        [command, *tiny_runs.flags(tiny_folder, task, run_dir, rollout__slots=16, **changes), *more]
    )


@pytest.fixture(scope="module")
def finished(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert run(folder, steps=12, checkpoint__keep_every=5) == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_a_run_learns_and_logs_every_step(finished):
    lines = tiny_runs.lines(finished / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(13))
    assert [line["step"] for line in lines if "eval/accuracy" in line] == list(range(0, 13, 2))
    assert lines[-1]["eval/reward_mean"] > 2 * lines[0]["eval/reward_mean"] > 0
    assert (
        lines[0]["eval/accuracy"] == pytest.approx(lines[0]["eval/pass@1"])
        and lines[0]["eval/pass@4"] > lines[0]["eval/pass@1"]
    )
    assert max(line["mismatch/max_logprob_gap"] or 0 for line in lines[1:]) < 1e-4
    assert lines[1]["reward/parts/share"] == lines[1]["reward/mean"]
    # Warm-up ends with the first checkpoint, for which Orbax compiles a few slices.
    assert lines[1]["compiles"] > 0 and not any(line["compiles"] for line in lines[3:])
    assert len(tiny_runs.lines(finished / "evaluations" / "step_000012.jsonl")) == 8 * 4
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["10", "12", "5"]


def test_each_draw_is_trained_on_or_dropped_exactly_once(finished):
    records = [record for file in (finished / "trajectories").iterdir() for record in tiny_runs.lines(file)]
    draws = json.loads((finished / "checkpoints/12/record/metadata").read_text())["progress"]["draws"]
    assert Counter(record["draw"] for record in records) == {
        d: 8 for d in range(draws["cursor"]) if d not in draws["unused"]
    }
    assert {record["status"] for record in records} == {"trained", "dropped_uniform", "dropped_reward_error"}
    failures = [record for record in records if "error" in record]
    assert all(record["row"] == 7 and "no sevens" in record["error"] for record in failures)
    assert sum(line.get("reward/errors", 0) for line in tiny_runs.metrics(finished)) == len(failures)


def test_a_resume_applies_changed_settings_on_another_mesh(run, finished, copy, capsys):
    changes = {"optimizer__learning_rate": 1e-4, "optimizer__schedule": "constant", "mesh__tensor": 2}
    assert run(copy, steps=14, **changes) == 0
    assert "optimizer.learning_rate 0.005 -> 0.0001" in capsys.readouterr().err
    lines = tiny_runs.metrics(copy)
    assert lines[:13] == tiny_runs.metrics(finished)
    assert [(line["step"], line["learning_rate"]) for line in lines[13:]] == [
        (s, pytest.approx(1e-4)) for s in (13, 14)
    ]
    assert tiny_runs.lines(copy / "metrics.jsonl")[14]["compiles"] == 0
    tiny.assert_close(tiny_runs.arrays(copy, 14), tiny_runs.arrays(finished, 12), 5e-3)
    assert tiny_runs.arrays(copy, 14, "adam")["count"] == 14


def test_logs_roll_back_to_the_checkpoint(run, finished, copy):
    shutil.rmtree(copy / "checkpoints" / "12")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "lo')
    assert run(copy, steps=10) == 0
    assert tiny_runs.metrics(copy) == tiny_runs.metrics(finished)[:11]
    assert max(file.name for file in (copy / "trajectories").iterdir()) == "step_000010.jsonl"


def test_eval_and_a_new_run_start_from_the_chosen_checkpoint(run, finished, tmp_path, capsys):
    wanted = {key: value for key, value in tiny_runs.metrics(finished)[10].items() if key.startswith("eval/")}
    assert run(finished, "--step=10", f"--out={tmp_path / 'responses.jsonl'}", command="eval") == 0
    assert json.loads(capsys.readouterr().out) == {"step": 10, **wanted}
    assert tiny_runs.lines(tmp_path / "responses.jsonl") == tiny_runs.lines(
        finished / "evaluations" / "step_000010.jsonl"
    )
    assert run(tmp_path / "new", steps=1, model__init_from=finished / "checkpoints" / "10") == 0
    assert tiny_runs.metrics(tmp_path / "new")[0] == {"step": 0, **wanted}


@pytest.mark.parametrize(("family", "lora"), [("qwen3_moe", 0), ("llama", 4)])
def test_transformers_gives_an_export_the_same_logits(run, tmp_path, monkeypatch, family, lora):
    torch = pytest.importorskip("torch", reason="the oracle, transformers, needs torch")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setattr("jaxrl.trainer.export.SHARD_BYTES", 30_000)
    changes = {"tie_word_embeddings": bool(lora)}
    source = tiny.write_model(tmp_path / "source", family, **changes)
    options = {
        "model__lora_rank": lora,
        "model__lora_alpha": 8,
        "algorithm__routing_replay": not lora,
        "data__eval": "",
    }
    assert run(tmp_path / "run", steps=2, model__path=source, **options) == 0
    assert tiny_runs.metrics(tmp_path / "run")[2]["mismatch/max_logprob_gap"] < 1e-4
    assert lora or tiny_runs.metrics(tmp_path / "run")[2]["moe/max_load"] > 1
    assert cli.main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--step=2"]) == 0

    model, tokens = tiny.model(family, changes=changes, lora=lora), np.arange(128) % tiny.VOCAB
    rows = Rows(tokens, np.arange(128), np.full(128, 127))
    ours = jax.jit(model.logits)(tiny.params(model) | tiny_runs.arrays(tmp_path / "run", 2), rows)
    after, before = (
        AutoModelForCausalLM.from_pretrained(folder)(torch.tensor(tokens)[None]).logits[0].detach().numpy()
        for folder in (tmp_path / "out", source)
    )
    tiny.assert_close(ours, after)
    assert np.abs(after - before).max() > 0.01
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1


def test_wandb_keeps_one_run_across_resumes(run, copy, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    for steps in (13, 14):
        assert run(copy, steps=steps, wandb__project="tests", wandb__tags="first,second", wandb__samples_every=1) == 0
    folders = sorted((tmp_path / "wandb").glob("offline-run-*"))
    assert {folder.name.rpartition("-")[2] for folder in folders} == {
        json.loads((copy / "config.json").read_text())["wandb_id"]
    }
    logged = next(folders[-1].glob("*.wandb")).read_bytes()
    assert b"reward/mean" in logged and b"second" in logged
    assert len(json.loads(next(folders[-1].rglob("responses*.table.json")).read_text())["data"]) == 8


def test_a_run_with_no_signal_or_held_out_prompts_says_why(run, task, tmp_path, capsys):
    assert run(tmp_path, steps=3, reward__name="dapo_math", data__eval=task / "train.jsonl", eval__max_problems=1) == 0
    errors = capsys.readouterr().err
    assert "no learning signal" in errors and "rollout.max_new_tokens=8" in errors and "Answer:" in errors
    assert "also in the training set" in errors
    assert tiny_runs.metrics(tmp_path)[1]["mismatch/max_logprob_gap"] is None


@pytest.mark.parametrize("key", ["reward__name", "eval__reward"])
def test_a_reward_that_always_fails_stops_the_run(run, task, copy, capsys, key):
    assert run(copy, steps=13, **{key: f"{task / 'reward.py'}:broken"}) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout__temprature": 1}, "Did you mean --config.rollout.temperature?"),
        ({"data__prompt_key": "nope"}, "nope"),
        ({"data__train": "missing.jsonl"}, "No file matches missing.jsonl"),
        ({"mesh__tensor": 3}, "does not divide"),
        ({"model__path": "/no/such/folder"}, "is not a folder"),
        ({"seed": 1}, "seed 0 -> 1"),
        ({"model__lora_rank": 2}, "model.lora_rank 0 -> 2"),
        ({"data__system_prompt": "Hi"}, "data.system_prompt '' -> 'Hi'"),
        ({"steps": 3}, "already trained 12"),
        ({"rollout__max_new_tokens": 4000}, "2048 positions"),
        ({"rollout__max_new_tokens": 200, "memory__tokens_per_device": 128}, "Raise it to 256"),
        ({"rollout__stop_tokens": "two"}, "'two' is not one token"),
        ({"algorithm__routing_replay": True}, "dense"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_input_gets_one_message_before_any_compile_and_damages_nothing(run, finished, capsys, changes, message):
    before, compiles = tiny_runs.contents(finished), CompileCounter()
    assert run(finished, **{"steps": 13, **changes}) == 1
    errors = capsys.readouterr().err
    assert errors.count("Error: ") == 1 and message in errors.partition("Error: ")[2]
    assert compiles.take() == 0 and tiny_runs.contents(finished) == before


def test_folders_that_are_not_this_runs_are_refused(run, finished, tiny_folder, tmp_path, capsys):
    def refused(code, message):
        return code == 1 and message in capsys.readouterr().err

    before = tiny_runs.contents(finished)
    assert refused(run(finished, model__path=tiny.write_model(tmp_path / "other", "qwen3", seed=1)), "another model")
    assert refused(run(tiny_folder), "not a jaxrl run's")
    assert refused(run(finished, "--step=7", command="eval"), "It has: 5, 10, 12")
    assert refused(cli.main(["export", str(finished), str(tiny_folder)]), "new or empty")
    holder = RunFolder(str(finished))
    holder.lock()
    assert refused(run(finished, steps=13), "in use")
    holder.unlock()
    assert tiny_runs.contents(finished) == before


def test_grade(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("response,answer\nAnswer: 25,025\n25,025\n")
    assert cli.main(["grade", str(tmp_path / "rows.csv"), "--reward=dapo_math"]) == 0
    assert [json.loads(line)["correct"] for line in capsys.readouterr().out.splitlines()] == [True, False]
