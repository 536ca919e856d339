"""`sampler.chat()`, with the real `openai` client."""

import asyncio
import functools
import json
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import pytest

from jaxrl.errors import UserError
from jaxrl.rollout import chat_gateway
from jaxrl.rollout.tool_threads import ToolThreads
from jaxrl.rollout.transcript import episode_messages
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.types import EpisodeFailed, SamplerFailed
from tests.rollout import chatting

openai = pytest.importorskip("openai")

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
CALLING = (
    '<think>\nHm.\n</think>\n\nTwo. <tool_call>{"name":"add","arguments":{"a":1,"b":"é"}}</tool_call>'
    '<tool_call>{"name":"add"}</tool_call><|im_end|>'
)


POSTING = """
import sys, urllib.request
url, key, body = sys.argv[1:]
urllib.request.urlopen(urllib.request.Request(url, body.encode(), {"Authorization": key}))
"""


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(scope="module")
def chat():
    return chatting.make_chat(max_prompt_tokens=300)


def converse(chat, agent, *turns, max_new_tokens=400):
    """Runs `agent` with the client's `create`, which also has the client, the session and the sampler."""
    sampler = chatting.Saying(chat, *(turns or ["Hi.<|im_end|>"]))

    async def episode():
        async with (
            chatting.turns_of(chat, sampler, max_new_tokens).chat() as session,
            openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key, timeout=30) as client,
        ):
            create = functools.partial(client.chat.completions.create, model="any")
            vars(create).update(client=client, session=session, sampler=sampler)
            await agent(create)
        return session.sequences

    return asyncio.run(episode())


def post(base_url, key, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", data, {"Authorization": f"Bearer {key}"})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return json.load(error) | {"status": error.status}


@pytest.mark.parametrize("stream", [False, True])
def test_calls_merge_although_the_client_rewrites_their_json_and_drops_the_thinking(chat, stream):
    async def agent(create):
        messages = [user("Go.")]
        if stream:
            options = {"stream_options": {"include_usage": True}}
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in await create(messages=messages, tools=TOOLS, stream=True, **options):
                state.handle_chunk(chunk)
            completion = state.get_final_completion()
        else:
            completion = await create(messages=messages, tools=TOOLS)
        (choice,) = completion.choices
        said = choice.message
        assert (choice.finish_reason, said.content, said.reasoning_content) == ("tool_calls", "Two.", "Hm.")
        assert [json.loads(call.function.arguments) for call in said.tool_calls] == [{"a": 1, "b": "é"}, {}]
        assert completion.usage.prompt_tokens == len(create.sampler.requests[0][0])
        assert completion.usage.completion_tokens == len(chat.tokenizer.encode(CALLING))
        calls = [
            {"id": "own", "type": "function", "function": {"name": "add", "arguments": arguments}}
            for arguments in ('{ "b": "\\u00e9", "a": 1 }', "")
        ]
        messages = [user([{"type": "text", "text": "Go."}]), assistant("Two.\n") | {"tool_calls": calls}]
        messages += [{"role": "tool", "tool_call_id": "own", "content": text} for text in ("3", "<|im_end|>")]
        said = (await create(messages=messages, tools=TOOLS)).choices[0].message
        await create(messages=[*messages, said, user("Again.")], tools=TOOLS)

    (sequence,) = converse(chat, agent, CALLING, "Three.<|im_end|>")
    assert chatting.trained_text(chat, sequence) == CALLING + "Three.<|im_end|>" * 2
    assert chat.tokenizer.decode(sequence.response) == (
        f"{CALLING}<|im_start|>tool 3<|im_end|><|im_start|>tool <|im_end|><|im_end|><|im_start|>assistant Three."
        "<|im_end|><|im_start|>user Again.<|im_end|><|im_start|>assistant Three.<|im_end|>"
    )
    assert sequence.response.tolist().count(chat.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 6
    roles = [message["role"] for message in episode_messages(Trajectory((sequence,)), "", chat)]
    assert roles == ["assistant", "tool", "tool", "assistant", "user", "assistant"]


def test_the_sampled_ids_are_kept_and_old_turns_cost_no_rendering_or_tokenising(chat, monkeypatch):
    # Neither a tag in single bytes nor half of a character comes back from its text.
    odd = [*chat.tokenizer.convert_tokens_to_ids(list("a<think>")), chat.tokenizer.encode("é")[0]]
    rendered = []
    render = chat.renderer.render
    monkeypatch.setattr(chat.renderer, "render", lambda *given: rendered.append(render(*given)) or rendered[-1])

    async def agent(create):
        messages = []
        for _ in range(12):
            messages.append(user("Go."))
            messages.append((await create(messages=messages)).choices[0].message.model_dump())

    (sequence,) = converse(chat, agent, odd, max_new_tokens=1000)
    assert sequence.response[sequence.loss_mask].tolist() == odd * 12
    assert len(set(rendered[-10:])) == 1


@pytest.mark.parametrize(
    ("second", "count"),
    [
        ({"messages": [user("A"), assistant("Hi."), user("B")]}, 1),
        ({"messages": [user("A"), assistant("<think>Own.</think>Hi."), user("B")]}, 1),
        ({"messages": [user("A")]}, 2),
        ({"messages": [user("Z"), assistant("Hi."), user("B")]}, 2),
        ({"messages": [user("A"), assistant("Ho."), user("B")]}, 2),
        ({"messages": [user("A"), user("Hi."), user("B")]}, 2),
        ({"messages": [user("A"), assistant("Hi."), user("B")], "tools": TOOLS}, 2),
    ],
)
def test_a_rewritten_history_starts_another_sequence(chat, second, count):
    async def agent(create):
        await create(messages=[user("A")])
        await create(**second)

    sequences = converse(chat, agent)
    assert len(sequences) == count
    wanted = chat.tokenizer.apply_chat_template(second["messages"], second.get("tools"), tokenize=False)
    assert chatting.whole_text(chat, sequences[-1]) == wanted + "<|im_start|>assistant Hi.<|im_end|>"


def test_conversations_may_interleave_and_branch_and_each_turn_is_trained_once(chat):
    async def agent(create):
        both_sampling = asyncio.Barrier(2)

        async def meet(_):
            await both_sampling.wait()
            return "Hi.<|im_end|>"

        await create(messages=[user("Main")])
        await create(messages=[user("Aside")])
        create.sampler.turns = [meet]
        await asyncio.gather(*(create(messages=[user("Main"), assistant("Hi."), user(each)]) for each in "AB"))

    trained = [chatting.trained_text(chat, sequence).count("Hi.") for sequence in converse(chat, agent)]
    assert trained[0] == 1 and sorted(trained) == [1, 1, 2]


@pytest.mark.parametrize("sent_back", ["Act: x\n", "Act: x\nSeen:"])
def test_a_requests_settings_reach_the_sampler(chat, sent_back):
    async def agent(create):
        (choice,) = (await create(messages=[user("A")], stop="Seen:", temperature=0.5, top_p=0.9, seed=1, n=1)).choices
        assert (choice.message.content, choice.finish_reason) == ("Act: x\n", "stop")
        (choice,) = (await create(messages=[user("A"), assistant(sent_back), user("B")], max_tokens=2)).choices
        assert (choice.message.content, choice.finish_reason) == ("Ac", "length")
        assert [(each.temperature, each.top_p) for _, each in create.sampler.requests] == [(0.5, 0.9), (1, 1)]

    (sequence,) = converse(chat, agent, "Act: x\nSeen: made up<|im_end|>")
    assert chatting.trained_text(chat, sequence) == "Act: x\nSeen:Ac"
    assert sequence.temperatures[sequence.loss_mask].tolist() == [0.5] * 12 + [1, 1]


def test_the_client_may_limit_the_calls_and_gets_a_broken_one_as_text(chat):
    async def agent(create):
        async def said(**settings):
            return (await create(messages=[user("A")], **settings)).choices[0].message

        assert len((await said(tools=TOOLS, parallel_tool_calls=False)).tool_calls) == 1
        for message in [await said(tools=TOOLS, tool_choice="none"), await said()]:
            assert message.tool_calls is None and "<tool_call>" in message.content
        assert (await said(tools=TOOLS)).content == "<tool_call>{</tool_call>"

    converse(chat, agent, CALLING, CALLING, CALLING, "<tool_call>{</tool_call><|im_end|>")


def test_what_cannot_be_honoured_is_refused_by_name(chat):
    refused = [
        ("n", 2),
        ("logprobs", True),
        ("tool_choice", "required"),
        ("response_format", {"type": "json_object"}),
        ("frequency_penalty", 0.5),
        ("reasoning_effort", "low"),
        ("temperature", -1),
        ("top_p", 0),
        ("max_completion_tokens", 0),
        ("stop", [""]),
        ("tools", [{"type": "web_search"}]),
        ("messages", []),
        ("messages", [user([{"type": "image_url"}])]),
        ("messages", [{"role": "critic", "content": "A"}]),
        ("messages", ["A"]),
        ("messages", [user("A"), assistant("B")]),
    ]

    async def agent(create):
        for name, value in refused:
            with pytest.raises(openai.BadRequestError) as error:
                await create(**{"messages": [user("A")], name: value})
            assert error.value.param.startswith(name) and error.value.type == "invalid_request_error"
        with pytest.raises(openai.NotFoundError, match="serves POST /v1/chat/completions"):
            await create.client.responses.create(model="any", input="A")
        with pytest.raises(openai.AuthenticationError):
            await create.client.with_options(api_key="wrong").models.list()
        assert [model.id async for model in create.client.models.list()] == ["policy"]
        for body in (b"{", b"[]"):
            assert (await asyncio.to_thread(post, create.session.base_url, create.session.api_key, body))[
                "status"
            ] == 400

    with pytest.raises(EpisodeFailed, match="answered no request; the last was refused: The last message"):
        converse(chat, agent)


def test_a_context_that_is_too_long_is_refused_as_openai_does(chat):
    async def agent(create):
        async def refused(messages, setting):
            with pytest.raises(openai.BadRequestError, match=f"maximum context length .* {setting}") as error:
                await create(messages=messages)
            assert error.value.code == "context_length_exceeded"

        await refused([user("x" * 400)], "data.max_prompt_tokens")
        await create(messages=[user("x" * 320)])  # longer than a prompt may be, so it has less room
        prompt, sampling = create.sampler.requests[0]
        assert len(prompt) + sampling.max_new_tokens == 300 + 60
        await create(messages=[user("A")])
        await refused([user("A"), assistant("Hi."), user("x" * 60)], "rollout.max_new_tokens")
        assert create.session.sequences[-1].finish_reason == "length"
        await create(messages=[user("A"), assistant("Hi."), user("x")])

    sequences = converse(chat, agent, max_new_tokens=60)
    assert [(len(sequence.replies), sequence.finish_reason) for sequence in sequences] == [(0, "stop"), (1, "stop")]


def test_an_answer_that_the_client_gave_up_on_is_not_recorded(chat):
    async def agent(create):
        sampling = asyncio.Event()
        cancelled = asyncio.Event()

        async def hang(_):
            sampling.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()

        create.sampler.turns = ["Hi.<|im_end|>", hang, "Ho.<|im_end|>"]
        await create(messages=[user("A")])
        messages = [user("A"), assistant("Hi."), user("B")]
        request = asyncio.create_task(create(messages=messages))
        await sampling.wait()
        request.cancel()
        await asyncio.wait_for(cancelled.wait(), 30)
        await create(messages=messages)

    (sequence,) = converse(chat, agent)
    assert chatting.trained_text(chat, sequence) == "Hi.<|im_end|>Ho.<|im_end|>"


def test_a_harness_cannot_hide_a_failure_of_the_sampler(chat):
    async def fail(_):
        raise SamplerFailed("no devices")

    async def agent(create):
        with pytest.raises(openai.InternalServerError, match="no devices"):
            await create(messages=[user("A")])
        assert len(create.sampler.requests) == 1  # and the client did not try again

    with pytest.raises(SamplerFailed):
        converse(chat, agent, fail)


def test_hundreds_of_blocking_clients_and_subprocesses_wait_at_once_on_one_server(chat):
    threads, processes = 300, 8

    async def main():
        asyncio.get_running_loop().set_default_executor(ToolThreads(threads + processes))
        all_waiting = asyncio.Barrier(threads + processes)

        async def echo(prompt):
            await all_waiting.wait()
            return prompt.split()[1].partition("<")[0] + "<|im_end|>"

        async def episode(number):
            body = {"messages": [user(str(number))]}
            async with chatting.turns_of(chat, chatting.Saying(chat, echo)).chat() as session:
                if number < threads:
                    await asyncio.to_thread(post, session.base_url, session.api_key, body)
                else:
                    arguments = [f"{session.base_url}/chat/completions", f"Bearer {session.api_key}", json.dumps(body)]
                    await asyncio.to_thread(
                        subprocess.run, [sys.executable, "-S", "-c", POSTING, *arguments], timeout=60
                    )
            return session

        sessions = await asyncio.gather(*map(episode, range(threads + processes)))
        assert (await asyncio.to_thread(post, sessions[0].base_url, sessions[0].api_key, {}))["status"] == 401
        return sessions

    sessions = asyncio.run(main())
    assert len({session.base_url for session in sessions}) == 1
    for number, session in enumerate(sessions):
        assert [chatting.trained_text(chat, sequence) for sequence in session.sequences] == [f"{number}<|im_end|>"]
    assert "jaxrl-chat" not in [thread.name for thread in threading.enumerate()]


def test_a_client_that_blocks_the_loop_is_told_so_and_ends_the_run(chat, monkeypatch):
    monkeypatch.setattr(chat_gateway, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(chat_gateway, "_SECONDS_FOR_OWN_TASK", 0.1)

    async def agent(create):
        session = create.session
        client = openai.OpenAI(base_url=session.base_url, api_key=session.api_key, timeout=30)
        with client, pytest.raises(openai.BadRequestError, match="blocks the event loop"):
            client.chat.completions.create(model="any", messages=[user("A")])

    with pytest.raises(UserError, match=r"\(test_chat_session.py, line \d+\).*asyncio.to_thread"):
        converse(chat, agent)
