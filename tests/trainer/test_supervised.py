"""Whole runs of supervised fine-tuning, against transformers, and reinforcement learning that starts from one."""

import json
import shutil

import numpy as np
import pytest

import jaxrl
from jaxrl import cli
from jaxrl.data.supervised.types import Example, MarkedTokens
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.learner.examples import pack_examples
from tests import tiny, tiny_runs
from tests.data.supervised.marking import chat
from tests.manual import run_snippet

# The tiny tokenizer has a token for each character. The marks are for transformers; jaxrl does not read them.
TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}={% else %}"
    "{% generation %}{{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor %}"
)
CHATS = [chat(*(f"{i}+{turn}" * (1 + (7 * i + turn) % 9) for turn in range(2 + 2 * (i % 3)))) for i in range(22)]
TOO_LONG = 22


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with tiny_runs.on_devices(1):
        yield


@pytest.fixture(scope="module")
def flags(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("chats")
    rows = [json.dumps({"messages": messages}) + "\n" for messages in [*CHATS, chat("?", "!" * 300)]]
    (folder / "chats.jsonl").write_text("".join(rows))
    (folder / "template.jinja").write_text(TEMPLATE)
    usual = {
        "model.path": tiny_folder,
        "data.train": folder / "chats.jsonl",
        "data.chat_template": folder / "template.jinja",
        "sft.batch_size": 7,
        "sft.max_tokens": 200,
        "sft.epochs": 2,
        "optimizer.learning_rate": 1e-2,
        "optimizer.clip_norm": "none",
        "checkpoint.every": 1,
        "checkpoint.keep": 9,
    }

    def flags(run_dir, **changes):
        settings = usual | {"run_dir": run_dir} | {key.replace("__", "."): value for key, value in changes.items()}
        return [f"--config.{key}={value}" for key, value in settings.items()]

    return flags


@pytest.fixture(scope="module")
def run(tmp_path_factory, flags):
    folder = tmp_path_factory.mktemp("sft") / "run"
    assert cli.main(["train", "--config=sft", *flags(folder)]) == 0
    return folder


def records(run, kind, step):
    return tiny_runs.lines(run / kind / f"step_{step:06d}.jsonl")


def test_two_epochs_hold_rows_out_and_count_what_is_too_long(run):
    first, *steps = tiny_runs.lines(run / "metrics.jsonl")
    assert [line["epoch"] for line in steps] == pytest.approx([step / 3 for step in range(1, 7)])
    assert sum(line["examples/trained"] for line in steps) == 40
    assert sum(line["examples/dropped"] for line in steps) == 2
    saved = [record for step in range(1, 7) for record in records(run, "trajectories", step)]
    assert [record["row"] for record in saved if record["status"] == "dropped_too_long"] == [TOO_LONG] * 2
    held_out = records(run, "evaluations", 6)
    assert len(held_out) == first["eval/examples"] == 2
    assert not {record["row"] for record in held_out} & {record["row"] for record in saved}
    assert held_out[0]["spans"][::2] == [f"{turn['content']}</s>" for turn in CHATS[held_out[0]["row"]][1::2]]
    assert steps[-1]["eval/loss"] < first["eval/loss"] - 0.5
    assert not any(line["compiles"] for line in steps[1:])
    assert not [key for key in steps[0] if key.startswith(("reward/", "mismatch/", "sampler/"))]


def test_the_loss_the_gradient_and_the_held_out_loss_are_those_of_transformers(run, tiny_folder):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from jaxrl.models.checkpoints.names import stored_tensors

    oracle = AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)

    def loss_of(rows):
        options = {"chat_template": TEMPLATE, "padding": True, "return_tensors": "pt"}
        batch = tokenizer.apply_chat_template([CHATS[i] for i in rows], return_assistant_tokens_mask=True, **options)
        labels = batch["input_ids"].masked_fill(batch.pop("assistant_masks") == 0, -100)
        return oracle(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss

    held_out = [record["row"] for record in records(run, "evaluations", 0)]
    trained_on = np.setdiff1d(np.arange(len(CHATS) + 1), held_out)
    first_batch = trained_on[np.random.default_rng([0, 0]).permutation(len(trained_on))[:7]]
    loss = loss_of([row for row in first_batch if row != TOO_LONG])
    loss.backward()
    before, first_step, *_ = tiny_runs.lines(run / "metrics.jsonl")
    assert before["eval/loss"] == pytest.approx(loss_of(held_out).item(), abs=1e-5)
    assert first_step["loss"] == pytest.approx(loss.item(), abs=1e-5) and first_step["micro_batches"] > 1
    means = tiny_runs.arrays(run, 1, "adam")["mu"]  # a tenth of the first gradient
    weights = tiny.model().weights
    ours = {stored: 10 * means[name][i] for name in weights for i, stored in stored_tensors(name, weights[name])}
    tiny.assert_close(ours, {name: weight.grad.numpy() for name, weight in oracle.named_parameters()})


def test_a_loop_on_rows_in_memory_resumes_exactly(run, flags, tmp_path, caplog):
    copy = shutil.copytree(run, tmp_path / "run")
    for step in (3, 4, 5, 6):
        shutil.rmtree(copy / "checkpoints" / str(step))
    config = load_config("sft", flags(copy))
    config.data.train = tiny_runs.lines(type(copy)(config.data.train))
    with jaxrl.open_run(config) as opened:
        assert (opened.step, opened.steps) == (2, 6)
        while opened.step < opened.steps:
            examples = opened.collect()
            with pytest.raises(UserError, match="each at most once"):
                opened.update(examples * 2)
            opened.update(examples[::-1])
    assert tiny_runs.metrics(copy) == tiny_runs.metrics(run)
    np.testing.assert_equal(tiny_runs.arrays(copy, 6), tiny_runs.arrays(run, 6))


def test_eval_gives_the_loss_that_training_logged(run, flags, tmp_path, capsys):
    assert cli.main(["eval", "--config=sft", f"--out={tmp_path / 'out.jsonl'}", *flags(run)]) == 0
    assert json.loads(capsys.readouterr().out)["eval/loss"] == tiny_runs.metrics(run)[-1]["eval/loss"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sft__batch_size": 8}, "has trained with sft.batch_size=7"),
        ({"sft__held_out": 3}, "sft.held_out None -> 3"),
        ({"data__eval": ""}, "data.eval 'arithmetic' -> ''"),
        ({"data__system_prompt": "S"}, "data.system_prompt '' -> 'S'"),
        ({"steps": 9}, "both say how long to train"),
        ({"algorithm__epochs": 2}, "algorithm.epochs has no effect with sft.enabled. Set sft.epochs."),
        ({"rollout__engine": "sglang"}, "rollout.engine has no effect"),
        ({"kl__coef": 0.1}, "kl.coef has no effect"),
        ({"eval__sets": '{"a": {"source": "a.csv", "reward": "math"}}'}, "eval.sets.a.reward has no effect"),
        ({"data__train": "rows.py:make"}, "data.train cannot be a generator"),
        ({"sft__held_out": 23}, "leaves none of the 23 rows"),
    ],
)
def test_what_makes_no_sense_is_refused(run, flags, change, message, capsys):
    assert cli.main(["train", "--config=sft", *flags(run, **change)]) == 1
    assert message in capsys.readouterr().err


def first_kl(tiny_folder, task, run_dir, **changes):
    settings = {"steps": 1, "data__eval": "", "kl__coef": 0.1, "algorithm__mini_batches": 1, **changes}
    assert cli.main(["train", *tiny_runs.flags(tiny_folder, task, run_dir, **settings)]) == 0
    return tiny_runs.metrics(run_dir)[1]["kl"]


def test_the_kl_starts_at_0_if_the_reference_is_the_warm_start(run, flags, tiny_folder, task, tmp_path, capsys):
    start = {"model__init_from": run, "rollout__save_tokens": True}
    assert first_kl(tiny_folder, task, tmp_path / "warm", kl__reference=run, **start) == pytest.approx(0, abs=1e-8)
    assert json.loads((tmp_path / "warm/config.json").read_text())["reference_step"] == 6
    assert "Set kl.reference" not in capsys.readouterr().err
    assert first_kl(tiny_folder, task, tmp_path / "unset", **start) > 0.1
    assert "Set kl.reference" in capsys.readouterr().err

    # The round trip: that run's best responses are the next one's data, token for token.
    responses = [each for each in records(tmp_path / "warm", "trajectories", 1) if each["finish_reason"] == "stop"]
    config = load_config(
        "sft", flags(tmp_path / "again", data__train=tmp_path / "warm", sft__min_reward=0, data__eval="")
    )
    with jaxrl.open_run(config) as opened:
        learned = [example.sequences[0] for example in opened.collect()]
    saved = [each["tokens"][0]["ids"] for each in responses]
    assert learned and all(
        tokens.tolist() in saved and trained[-1] and tokens[-1] == tiny.EOS for tokens, trained in learned
    )


def test_under_lora_the_reference_may_be_a_run_or_another_model(run, flags, tiny_folder, task, tmp_path, capsys):
    lora = {"model__lora_rank": 2}
    config = load_config("sft", flags(tmp_path / "lora", data__eval="", sft__epochs=1, **lora))
    rows = [{"messages": messages} for messages in CHATS] + [{"prompt": "?", "completion": "!"}]
    _, *lines = run_snippet("docs/sft.md#from-python", tmp_path)["fine_tune"](config, rows)
    saved = [record for line in lines for record in records(tmp_path / "lora", "trajectories", line["step"])]
    assert {(each["row"], each["status"]) for each in saved if each["status"] != "trained"} == {
        (22, "dropped_filtered")
    }
    assert all("lora" in name for name in tiny_runs.arrays(tmp_path / "lora", 4))
    start = {"model__init_from": tmp_path / "lora", "kl__estimator": "exact", **lora}
    checkpoint = tmp_path / "lora/checkpoints/4"
    assert first_kl(tiny_folder, task, tmp_path / "a", kl__reference=checkpoint, **start) == pytest.approx(0, abs=1e-6)
    assert cli.main(["export", str(tmp_path / "lora"), str(tmp_path / "merged")]) == 0
    assert first_kl(tiny_folder, task, tmp_path / "b", kl__reference=tmp_path / "merged", **start) < 1e-5

    for reference, message in ((run, "was trained with"), (tmp_path / "gone", "kl.reference: ")):
        changes = {"kl__coef": 0.1, "kl__reference": reference, **lora}
        assert cli.main(["train", *tiny_runs.flags(tiny_folder, task, tmp_path / "c", **changes)]) == 1
        assert message in capsys.readouterr().err


def test_a_batch_with_more_sequences_than_were_planned_for_loses_none():
    rng = np.random.default_rng(0)
    sequences = [MarkedTokens(rng.integers(tiny.VOCAB, size=100, dtype=np.int32), np.arange(100) > 9) for _ in range(3)]
    model = tiny.model()
    spec = tiny.packing(model, trajectories=3)
    learner = tiny.learner(model, load_config("sft"), spec)
    apart = learner.summed_losses(pack_examples([Example(0, "", (each,)) for each in sequences], spec))
    assert learner.capacity == 1
    together = learner.summed_losses(pack_examples([Example(0, "", tuple(sequences * 2))], spec))
    assert learner.capacity == 2
    assert together[0] == pytest.approx(2 * apart.sum(), rel=1e-5)
