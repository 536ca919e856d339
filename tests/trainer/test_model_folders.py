"""Model folders as users have them: end-of-turn tokens, stored heads, short tables and pickled weights."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrl.config import DataConfig
from jaxrl.errors import UserError
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.trainer.export import export
from jaxrl.trainer.stop_tokens import find_stop_tokens
from tests import saved_runs, tiny
from tests.saved_runs import base_model

# The ids that these get, in a model with room for all but the last.
TOKENS = {"<|im_end|>": 96, "<|end|>": 97, "<|return|>": 98, "<|user|>": 99, "<|beyond|>": 100}
TABLE = "model.embed_tokens.weight"


def template(after):
    return "{% for m in messages %}{{ m.content }}" + after + "{% endfor %}"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"), "qwen3", vocab_size=100, tie_word_embeddings=True)
    tokenizer = HFCheckpoint(str(folder)).tokenizer()
    tokenizer.add_tokens(list(TOKENS), special_tokens=True)
    tokenizer.chat_template = template("<|im_end|>\n")
    tokenizer.save_pretrained(folder)
    assert tokenizer.convert_tokens_to_ids(list(TOKENS)) == list(TOKENS.values())
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize(
    ("text", "ends"),
    [
        (template("<|im_end|>\n"), ["<|im_end|>"]),
        (template(" <|end|>\n") + "</s>", ["<|end|>"]),
        (template("{{ '<|return|>' if loop.last else '<|end|>' }}"), ["<|return|>"]),
        (
            "{% for m in messages %}{% if m.role == 'user' %}<|user|>{% endif %}{{ m.content }}{% endfor %}",
            ["<|user|>"],
        ),
        (template("{{ '</s>' if loop.last else '<|im_end|>' }}"), ["<|im_end|>"]),
        (template("</s><|user|>"), []),
        (template("\n\n"), []),
    ],
    ids=[
        "ChatML",
        "before the EOS",
        "only the last turn's",
        "the next turn's opening",
        "earlier turns'",
        "the EOS",
        "plain text",
    ],
)
def test_the_token_that_ends_a_turn_stops_a_response(folder, tmp_path, text, ends):
    wanted = (tiny.EOS, *(TOKENS[end] for end in ends))
    (tmp_path / "own.jinja").write_text(text)
    assert base_model(folder, tmp_path / "run", data__chat_template=tmp_path / "own.jinja").stop_tokens == wanted
    (folder / "chat_template.jinja").write_text(text)
    assert base_model(folder, tmp_path / "run").stop_tokens == wanted
    assert base_model(folder, tmp_path / "run", data__chat=False).stop_tokens == (tiny.EOS,)


@pytest.mark.parametrize(
    ("name", "ends", "others"),
    [
        ("gptoss", ["<|return|>", "<|call|>"], ["<|end|>", "<|start|>", "<|message|>"]),
        ("gemma4_v5", ["<turn|>", "<|tool_response>"], ["<|turn>", "<tool_call|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"], ["<|assistant|>", "</think>"]),
        ("olmo3_instruct", ["<|im_end|>"], ["<|im_start|>"]),
    ],
)
def test_published_templates_stop_after_answers_and_after_calls(shared_data, tiny_folder, name, ends, others):
    file = shared_data / "chat_templates" / f"{name}.jinja"
    if not file.is_file():
        pytest.skip(f"{file.name} is not in ../shared/data/chat_templates")
    tokenizer = HFCheckpoint(str(tiny_folder)).tokenizer()
    tokenizer.add_tokens([*ends, *others], special_tokens=True)
    data = DataConfig(chat_template=str(file))
    assert tokenizer.convert_ids_to_tokens(find_stop_tokens(tokenizer, 200, [], [data], [])) == ["</s>", *ends]


def test_each_tasks_template_counts(folder, tmp_path):
    (tmp_path / "own.jinja").write_text(template("<|end|>"))
    tasks = json.dumps({"a": {}, "b": {"chat_template": str(tmp_path / "own.jinja")}})
    assert base_model(folder, tmp_path / "run", tasks=tasks).stop_tokens == (tiny.EOS, 96, 97)


def test_an_end_of_turn_that_is_no_token_earns_a_warning(folder, tmp_path, caplog):
    (folder / "chat_template.jinja").write_text(template("<|eot_id|>"))
    assert base_model(folder, tmp_path / "run").stop_tokens == (tiny.EOS,)
    assert "<|eot_id|>, which is no token" in caplog.text


def test_end_tokens_beyond_the_table_are_refused_by_name(folder, tmp_path):
    with pytest.raises(UserError, match=r"'<\|beyond\|>' is not one token of this model, whose ids end at 99"):
        base_model(folder, tmp_path / "run", rollout__stop_tokens="<|beyond|>").check()
    (folder / "chat_template.jinja").write_text(template("<|beyond|>"))
    with pytest.raises(UserError, match=r"<\|beyond\|> \(id 100\).*only 100 rows"):
        base_model(folder, tmp_path / "run").check()
    for name, change in (
        ("config.json", {"eos_token_id": 100}),
        ("tokenizer_config.json", {"eos_token": "<|beyond|>"}),
    ):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    with pytest.raises(UserError, match="end token has the id 100"):
        base_model(folder, tmp_path / "run", data__chat=False).check()


@pytest.mark.parametrize("generation_config", [None, {"eos_token_id": 0, "temperature": 0.6, "do_sample": True}])
def test_an_export_stops_and_prompts_as_the_run_did(folder, tmp_path, generation_config):
    from transformers import AutoTokenizer, GenerationConfig

    if generation_config:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    (tmp_path / "own.jinja").write_text(template("<|end|>"))
    changes = {"rollout__stop_tokens": "<|return|>,7", "data__chat_template": tmp_path / "own.jinja"}
    saved_runs.save(base_model(folder, tmp_path / "run", **changes))
    shutil.rmtree(folder)  # A run that trained every weight needs nothing but itself.
    export(str(tmp_path / "run"), str(tmp_path / "out"))
    exported = GenerationConfig.from_pretrained(tmp_path / "out")
    assert exported.eos_token_id == [tiny.EOS, 7, 97, 98]
    assert exported.temperature == 0.6 if generation_config else exported.bos_token_id == 1
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template("<|end|>")


def test_a_tied_model_may_store_its_table_under_either_name_or_both(folder, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    table = tensors.pop(TABLE)
    for names in ([TABLE, "lm_head.weight"], ["lm_head.weight"]):
        save_file(tensors | dict.fromkeys(names, table), folder / "model.safetensors")
        base = base_model(folder, tmp_path / "run")
        base.check()
        np.testing.assert_array_equal(saved_runs.loaded(base)["embed_tokens.weight"], table)


def test_a_tied_model_with_another_head_is_refused_unless_its_run_has_begun(original, folder, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    head = tensors[TABLE].copy()
    head[-1, -1] += 0.01
    save_file(tensors | {"lm_head.weight": head}, folder / "model.safetensors")
    message = f"tie_word_embeddings, but the stored lm_head.weight differs from {TABLE}"
    with pytest.raises(UserError, match=message):
        base_model(folder, tmp_path / "run").check()
    for role in ("distill__teacher", "kl__reference"):
        with pytest.raises(UserError, match=message):
            base_model(original, tmp_path / "run", kl__coef=0.1, **{role: folder}).check()
    saved_runs.save(base_model(folder, tmp_path / "run"))
    base_model(folder, tmp_path / "run").check()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", r"only in PyTorch's format \(pytorch_model.bin\).*from_pretrained.*save_pretrained"),
        ("pytorch_model-00001-of-00002.bin", "only in PyTorch's format"),
        ("model-00001-of-00002.safetensors", "but no model.safetensors.index.json"),
    ],
)
def test_weights_in_another_form_get_a_way_out(folder, name, message):
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(UserError, match=message):
        HFCheckpoint(str(folder))
