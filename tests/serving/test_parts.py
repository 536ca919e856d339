"""The parts of `jaxrl serve` that need no server."""

import asyncio

import numpy as np
import pytest

from jaxrl import cli
from jaxrl.data.text import text_of
from jaxrl.hosts.remote import Remote
from jaxrl.models import weights
from jaxrl.planning.server_size import server_spec
from jaxrl.samplers.types import Sampling
from jaxrl.secrets import API_KEY_VARIABLE
from jaxrl.serving.access import Access
from jaxrl.serving.address import Address
from jaxrl.serving.drafts import GrowingText
from jaxrl.serving.service import Service
from jaxrl.serving.target import find_target
from jaxrl.serving.worker import ServingWorker, merged_model
from jaxrl.trainer.base_model import BaseModel
from jaxrl.weights.publisher import Publisher
from jaxrl_sglang import ADMIN_KEY_VARIABLE
from jaxrl_sglang.store import new_version
from tests import tiny, tiny_families, tiny_runs
from tests.rollout import chatting


def test_text_grows_by_whole_characters_however_the_tokens_come():
    tokenizer = chatting.make_tokenizer()
    whole = "a\u00e9\u4e2d\U0001f600 \U0001f600\U0001f600<think>z"
    tokens = np.array(tokenizer.encode(whole), np.int32)
    for size in range(1, 8):
        growing = GrowingText(lambda some: text_of(tokenizer, some))
        for start in range(0, len(tokens), size):
            growing.extend(tokens[start : start + size])
            assert growing.text == tokenizer.decode(tokens[: start + size]).rstrip("\ufffd")
        assert growing.text == whole


@pytest.mark.parametrize(
    ("on_loopback", "api_key", "admin_key", "may_chat", "may_train"),
    [
        (True, "", "", {"", "api", "admin"}, {"", "api", "admin"}),
        (False, "", "", {"", "api", "admin"}, set()),
        (True, "api", "", {"api"}, set()),
        (True, "", "admin", {"admin"}, {"admin"}),
        (False, "api", "admin", {"api", "admin"}, {"admin"}),
    ],
)
def test_who_may_call_what(monkeypatch, on_loopback, api_key, admin_key, may_chat, may_train):
    monkeypatch.setenv(API_KEY_VARIABLE, api_key)
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, admin_key)
    access = Access(on_loopback, 1)
    assert set(filter(access.may_chat, ["", "api", "admin"])) == may_chat
    assert set(filter(access.may_train, ["", "api", "admin"])) == may_train


@pytest.mark.parametrize("changes", [{}, {"model__lora_rank": 4}], ids=["all weights", "lora"])
def test_a_run_is_served_with_its_trained_weights_and_its_settings(tiny_folder, task, tmp_path, changes):
    changes = changes | {"steps": 2, "eval__temperature": 0, "rollout__top_p": 0.9, "optimizer__learning_rate": 0.05}

    async def answers(target, prompts):
        base = BaseModel(target.config)
        spec = server_spec(target.config, merged_model(base), 64, base.stop_tokens, 0)
        worker = ServingWorker(base)
        worker.build(spec, target.checkpoint)
        service = Service(Remote.local(worker), spec)
        await service.open()
        sequences = [
            await service.sampler.generate(np.array(base.tokenizer.encode(p)), Sampling(8, 0), (0, 0)) for p in prompts
        ]
        return [
            base.tokenizer.decode(each.response[: len(each.response) - each.ends_with_stop_token]) for each in sequences
        ]

    with tiny_runs.on_devices(1):
        assert cli.main(["train", *tiny_runs.flags(tiny_folder, task, tmp_path, **changes)]) == 0
        before, after = (
            [line["response"] for line in tiny_runs.lines(tmp_path / f"evaluations/step_00000{step}.jsonl")[::4]]
            for step in (0, 2)
        )
        target = find_target(str(tmp_path), None, ["--config.rollout.slots=8"])
        assert asyncio.run(answers(target, [f"<s>{i}-1=" for i in range(8)])) == after != before
    assert target.config.rollout.top_p == 0.9
    assert find_target(str(tmp_path / "checkpoints" / "2"), None, []).checkpoint == target.checkpoint


@pytest.mark.parametrize(("case", "multimodal"), [("qwen3_5", True), ("gpt_oss", False)])
def test_other_families_are_served_from_their_files_and_from_the_store(case, multimodal, tmp_path):
    torch = pytest.importorskip("torch")
    oracle = tiny_families.write(tmp_path / "model", case, multimodal=multimodal)
    prompt = np.arange(2, 32, dtype=np.int32)

    async def sample():
        base = BaseModel(find_target(str(tmp_path / "model"), None, ["--config.rollout.slots=2"]).config)
        model = merged_model(base)
        spec = server_spec(base.config, model, 64, (), 0)
        worker = ServingWorker(base)
        worker.build(spec, None)
        service = Service(Remote.local(worker), spec)
        await service.open()
        sequences = [await service.sampler.generate(prompt, Sampling(8), (0, 0))]
        own = weights.load(model, base.pretrained, weights.describe(model, model.weights))
        publisher = Publisher(model, str(tmp_path / "store"), 1, 10)
        for params in (tiny.params(model), own):
            await service.load(str(tmp_path / "store"), publisher.publish(params, new_version(0)).result().version)
            sequences.append(await service.sampler.generate(prompt, Sampling(8), (0, 0)))
        return sequences

    def gap(sequence):
        with torch.no_grad():
            logits = oracle(torch.tensor([[*prompt, *sequence.response]])).logits[0, len(prompt) - 1 : -1]
        return np.abs(logits.log_softmax(-1).numpy()[np.arange(8), sequence.response] - sequence.logprobs).max()

    with tiny_runs.on_devices(1):
        from_files, from_other_weights, from_store = map(gap, asyncio.run(sample()))
    assert max(from_files, from_store) < 1e-3 and from_other_weights > 0.1


def test_mistakes_are_refused_before_any_weight_is_read(tiny_folder, tmp_path, capsys):
    def refusal(*arguments):
        with tiny_runs.on_devices(1):
            assert cli.main(["serve", *map(str, arguments)]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    assert "Name a run or a model" in refusal()
    assert "is not a folder" in refusal(tmp_path / "missing", "--port=0")
    assert "exceeds the model's 2048 positions" in refusal(tiny_folder, "--port=0", "--context-length=4096")
    assert "Atari" in refusal("--config=appo_latency")
    assert "name its run" in refusal("--config=sft")
    with Address("127.0.0.1", 0, None, None).bind() as taken:  # by a server that is still loading
        assert "Cannot listen on 127.0.0.1" in refusal(tiny_folder, f"--port={taken.getsockname()[1]}")
