"""The real `openai` client against a real `jaxrl serve`, on two data shards."""

import asyncio
import functools
import itertools
import json
import signal

import numpy as np
import pytest

from jaxrl.samplers.fleet.server import Request, Server, ServerFault, open_session
from jaxrl.samplers.types import Sampling
from jaxrl.secrets import API_KEY_VARIABLE
from jaxrl.weights.publisher import Publisher
from jaxrl_sglang import ADMIN_KEY_VARIABLE
from jaxrl_sglang.store import new_version
from tests import servers, tiny, tiny_runs
from tests.manual import run_snippet
from tests.rollout import chatting

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.slow

API_KEY = "the-key-for-chats"
MOST_REQUESTS = 200
CONTEXT = 2048
# The prompt's last character says what comes next, so that a model with no context can tell.
TEMPLATE = chatting.TEMPLATE + "{{ '^' if messages[-1].role == 'tool' else '|' if tools else '~' }}"
CALL = '{"name": "add", "arguments": {"a": 2, "b": 3}}'
THOUGHT = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLM\u00e9"
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
SIZES = {"vocab_size": 320, "tie_word_embeddings": False}


@pytest.fixture(scope="module")
def tokenizer():
    made = chatting.make_tokenizer(TEMPLATE)
    made.add_tokens([CALL, "It is 5."])
    made.eos_token = "<|im_end|>"
    return made


@pytest.fixture(scope="module")
def server(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("served") / "model"
    tiny.write_model(folder, "qwen3", eos_token_id=tokenizer.eos_token_id, **SIZES)
    tokenizer.save_pretrained(folder)
    arguments = ["serve", str(folder), "--port=0", f"--max-requests={MOST_REQUESTS}", "--config.rollout.slots=16"]
    variables = {API_KEY_VARIABLE: API_KEY, ADMIN_KEY_VARIABLE: servers.KEY, "JAX_NUM_CPU_DEVICES": "2"}
    with servers.running(folder, arguments, **variables) as served:
        yield served


@pytest.fixture(scope="module")
def weights(server, tokenizer, tmp_path_factory):
    """Loads the model's own `random` weights, or `scripted` ones with which each token has one successor."""
    model = tiny.model(changes=SIZES)
    random = tiny.params(model)
    scripted = {name: np.array(value) for name, value in random.items()}
    for name in ("layers.self_attn.o_proj.weight", "layers.mlp.down_proj.weight", "lm_head.weight"):
        scripted[name][:] = 0
    scripted["norm.weight"][:] = 1
    table = scripted["embed_tokens.weight"]
    for text in (f"|<think>{THOUGHT}</think><tool_call>{CALL}</tool_call><|im_end|>", "^It is 5.<|im_end|>", "~0123~"):
        tokens = tokenizer.encode(text, add_special_tokens=False)
        for token, successor in itertools.pairwise(tokens):
            scripted["lm_head.weight"][successor] += 30 * table[token] / np.linalg.norm(table[token])
    store = tmp_path_factory.mktemp("store")
    publisher = Publisher(model, str(store), 1, 10)
    versions = {
        name: publisher.publish(values, new_version(0)).result().version
        for name, values in {"random": random, "scripted": scripted}.items()
    }

    def load(name):
        assert server.post("update_weights_from_disk", {"model_path": f"jaxrl:{store}/{versions[name]}"})[0] == 200

    return load


def client_of(server, kind=openai.OpenAI, key=API_KEY):
    return kind(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def asking(text, **more):
    return {"model": "any", "messages": [{"role": "user", "content": text}], **more}


def health(server):
    return json.loads(server.get("health")[1])


def wait_for(server, **wanted):
    tiny_runs.wait_until(lambda: wanted.items() <= health(server).items(), server.process)


def test_200_clients_at_once_each_get_what_transformers_gives(server, tokenizer):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    requests = [asking(f"{i:03d}", temperature=0, max_tokens=10) for i in range(MOST_REQUESTS)]
    prompts = [tokenizer.apply_chat_template(each["messages"], add_generation_prompt=True) for each in requests]
    prompts = torch.tensor([prompt["input_ids"] for prompt in prompts])
    oracle = AutoModelForCausalLM.from_pretrained(server.model)
    stop = tokenizer.eos_token_id
    sampled = oracle.generate(prompts, do_sample=False, max_new_tokens=10, pad_token_id=stop)[:, prompts.shape[1] :]
    wanted = [tokenizer.decode(tokens[: (*tokens, stop).index(stop)]) for tokens in sampled.tolist()]

    async def ask(client, request, stream):
        answer = await client.chat.completions.create(**request, stream=stream)
        if not stream:
            return answer.choices[0].message.content
        return "".join([chunk.choices[0].delta.content or "" async for chunk in answer])

    async def ask_all():
        async with client_of(server, openai.AsyncOpenAI) as client:
            return await asyncio.gather(*(ask(client, each, i % 2 == 1) for i, each in enumerate(requests)))

    assert len(set(wanted)) > 100, "the answers must tell the clients apart"
    assert asyncio.run(ask_all()) == wanted


def test_a_seed_repeats_an_answer_and_without_one_each_is_new(server, weights):
    weights("random")
    client = client_of(server)

    def answer(**more):
        return client.chat.completions.create(**asking("Hi", max_tokens=20, **more)).choices[0].message.content

    assert answer(seed=1) == answer(seed=1)
    assert len({answer(seed=1), answer(seed=2), answer(), answer()}) == 4


def test_a_tool_is_called_and_answered_whole_and_as_a_stream(server, weights):
    weights("scripted")
    client = client_of(server)
    request = asking("2 + 3?", tools=[ADD])
    whole = client.chat.completions.create(**request).choices[0]
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk" and event.chunk.choices]
        streamed = stream.get_final_completion()
    for choice in (whole, streamed.choices[0]):
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 2, "b": 3})
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", THOUGHT)
        assert not choice.message.content
    assert sum("reasoning_content" in delta.model_extra for delta in deltas) == 2, "one for each burst"
    assert streamed.usage.completion_tokens == len(THOUGHT.encode()) + 6

    request["messages"] += [whole.message, {"role": "tool", "tool_call_id": call.id, "content": "5"}]
    final = client.chat.completions.create(**request).choices[0]
    assert (final.message.content, final.finish_reason) == ("It is 5.", "stop")


@pytest.mark.parametrize("stop", ["3~0", "0123~" * 7])
def test_a_stream_shows_nothing_of_a_stop_string(server, weights, stop):
    weights("scripted")
    chunks = list(client_of(server).chat.completions.create(**asking("Count.", stop=stop, stream=True)))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == ("0123~" * 9).partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_clients_that_leave_free_their_pages(server, weights):
    weights("scripted")
    create = client_of(server).chat.completions.create
    streams = [create(**asking(f"{i}", stream=True)) for i in range(4)]
    assert health(server)["pages_in_use"] > 0
    for stream in streams:
        stream.close()
    create(**asking("Count.", max_tokens=64))  # By themselves, they would go on for thirty times as long.
    assert (health(server)["requests"], health(server)["pages_in_use"]) == (0, 0)


def test_a_full_server_refuses_more_chats_until_some_leave(server, weights):
    weights("scripted")

    async def leave():
        async with client_of(server, openai.AsyncOpenAI) as client:
            create = client.chat.completions.create
            # These never end by themselves, and together would take the server minutes.
            asked = [asyncio.create_task(create(**asking(f"{i}", stream=i % 2 == 1))) for i in range(MOST_REQUESTS)]
            await asyncio.to_thread(wait_for, server, requests=MOST_REQUESTS)
            with pytest.raises(openai.RateLimitError, match="--max-requests"):
                await create(**asking("One too many."))
            assert server.post("generate", {})[0] == 400, "not 429: a trainer's requests are counted apart"
            await asyncio.to_thread(tiny_runs.wait_until, lambda: health(server)["pages_in_use"], server.process)
            for task in asked:
                task.cancel()

    asyncio.run(leave())
    wait_for(server, requests=0, pages_in_use=0)


def test_an_answer_carries_on_under_new_weights(server, weights):
    weights("scripted")
    with client_of(server).chat.completions.create(**asking("Count.", temperature=0, stream=True)) as stream:
        weights("random")
        text = ""
        for chunk in stream:
            text += chunk.choices[0].delta.content or ""
            if text.strip("0123~"):
                break
    assert text.startswith("0123~" * 6) and text.strip("0123~"), "first as scripted, and then not"


def test_the_manuals_client_prints_the_answer(server, weights, tmp_path, monkeypatch, capsys):
    weights("scripted")
    client = client_of(server)
    client.chat.completions.create = functools.partial(client.chat.completions.create, max_tokens=7)
    monkeypatch.setattr(openai, "OpenAI", lambda **_: client)
    run_snippet("docs/serve.md#serving", tmp_path)
    assert capsys.readouterr().out == "0123~01"


def test_keys_and_limits(server):
    client = client_of(server)
    assert client.chat.completions.create(**asking("Hi", max_tokens=2, top_p=1e-50)).choices
    for stop in ("\ud83d", ["x"] * 65):
        assert server.post("v1/chat/completions", asking("Hi", stop=stop))[0] == 400
    assert [model.id for model in client.models.list()] == [str(server.model)]
    assert client_of(server, key=servers.KEY).models.list().data
    with pytest.raises(openai.AuthenticationError):
        client_of(server, key="wrong").chat.completions.create(**asking("Hi"))
    for route in ("generate", "update_weights_from_disk", "abort_request", "jaxrl/describe"):
        assert server.post(route, {}, key=API_KEY)[0] == 401
    with pytest.raises(openai.BadRequestError, match=rf"length is {CONTEXT} tokens.*--context-length"):
        client.chat.completions.create(**asking("x" * CONTEXT, stream=True))
    with pytest.raises(openai.APIStatusError, match=r"413.*1,048,576 bytes"):
        client.chat.completions.create(**asking("x" * 2**20))
    assert server.post("v1/completions", {})[0] == 404
    assert API_KEY not in server.log.read_text()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input_ids": [320]}, "from 0 to 319"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"input_ids": [1] * CONTEXT}, "--context-length"),
        ({"input_ids": [1], "sampling_params": {"max_new_tokens": CONTEXT}}, "`max_new_tokens`"),
        ({"input_ids": [1], "sampling_params": {"top_k": 5}}, "`top_k`"),
        ({"input_ids": [1], "sampling_params": {"min_p": 0.1}}, "`sampling_params`"),
        ({"input_ids": [1], "return_routed_experts": True}, "routing_replay"),
    ],
)
def test_generate_refuses_what_it_cannot_honour(server, body, cause):
    status, answer = server.post("generate", body)
    assert (status, cause in answer["error"]["message"]) == (400, True), answer


def test_a_request_has_stop_tokens_of_its_own(server, weights, tokenizer):
    weights("scripted")

    def text(prompt, **parameters):
        body = {"input_ids": tokenizer.encode(prompt), "sampling_params": {"max_new_tokens": 6, **parameters}}
        return tokenizer.convert_ids_to_tokens(server.post("generate", body)[1]["output_ids"])

    assert text("~", stop_token_ids=tokenizer.encode("2")) == ["0", "1", "2"]
    assert text("^") == ["It is 5.", "<|im_end|>"]
    assert len(text("^", ignore_eos=True)) == 6


def test_a_stop_signal_hands_back_what_has_been_sampled(server, weights, tokenizer, monkeypatch):
    """It comes last, since it stops the shared server."""
    monkeypatch.setenv(ADMIN_KEY_VARIABLE, servers.KEY)
    weights("scripted")

    async def stop():
        async with open_session() as session:
            client = Server(server.url, session, 120)
            request = Request(tokenizer.encode("~"), Sampling(2000), ())
            asked = [asyncio.create_task(client.generate(request)) for _ in range(40)]
            while health(server)["requests"] < 40 or health(server)["pages_in_use"] < 64:
                await asyncio.sleep(0.01)
            server.process.send_signal(signal.SIGTERM)
            replies = await asyncio.gather(*asked)
            assert listed.exists() and await client.boot(10), "or the trainer would drop it, and unread replies"
            with pytest.raises(ServerFault, match="stopping"):
                await client.generate(request)
            return replies

    listed = server.model.parent / "servers" / "node.txt"
    texts = [tokenizer.decode(reply.tokens) for reply in asyncio.run(stop())]
    assert all(("0123~" * 400).startswith(text) for text in texts) and 30 < max(map(len, texts)) < 2000
    assert server.process.wait(60) == 128 + signal.SIGTERM
    assert "Traceback" not in server.log.read_text()
    assert not listed.exists()
