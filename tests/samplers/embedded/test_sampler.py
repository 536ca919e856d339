import asyncio
import dataclasses
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxrl.errors import UserError
from jaxrl.rollout.turns import Turns
from jaxrl.samplers.embedded.scheduler import Scheduler
from jaxrl.samplers.types import EpisodeFailed, SamplerFailed, Sampling
from jaxrl.telemetry.compiles import CompileCounter
from tests import tiny, tiny_deepseek, tiny_families
from tests.samplers.embedded.bench import STOPS, TEMPERATURE, Bench, largest_gap, letters

SAMPLING = Sampling(70, temperature=TEMPERATURE, top_p=0.8)
RNG = np.random.default_rng(0)
SYSTEM = RNG.integers(tiny.VOCAB, size=30)
# A common beginning, a prompt that is another's beginning, a single token, and prompts of several chunks.
PROMPTS = [np.append(SYSTEM, RNG.integers(tiny.VOCAB, size=n)) for n in (20, 3, 0)] + [
    RNG.integers(tiny.VOCAB, size=n) for n in (1, 49, 75)
]
MANY_DEVICES = jax.device_count() > 8


def pairs(prompts=PROMPTS, sampling=SAMPLING, delay=lambda key: 0):
    async def episode(sampler, prompt, key):
        await asyncio.sleep(delay(key))
        return await sampler.generate(prompt, sampling, key)

    return lambda sampler: [episode(sampler, p, (i, n, 0)) for i, p in enumerate(prompts) for n in range(2)]


def conversations(turns=3, tokens=40):
    async def episode(sampler, prompt, key):
        own = Turns(sampler, dataclasses.replace(SAMPLING, max_new_tokens=165), key, SimpleNamespace(tokenizer=None))
        sequence = await own.generate(prompt, tokens)
        for turn in range(1, turns):
            sequence = await own.extend(sequence, SYSTEM[turn : turn + 5], tokens)
        return sequence

    return lambda sampler: [episode(sampler, p, (i, n)) for i, p in enumerate(PROMPTS) for n in range(2)]


@pytest.fixture(scope="module")
def bench():
    return Bench(tiny.model(), slots=12)


def test_logprobs_match_the_trainer_under_temperature_and_top_p(bench):
    sequences = bench.run(pairs())
    assert largest_gap(bench.model, bench.params, sequences) < 1e-4
    assert {sequence.finish_reason for sequence in sequences} == {"stop", "length"}
    for sequence in sequences:
        assert not np.isin(sequence.response[:-1], STOPS).any()
        assert sequence.response[-1] in STOPS if sequence.finish_reason == "stop" else len(sequence.response) == 70


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "deepseek_v4", "ministral", "qwen3_5_moe"])
def test_shared_continued_and_recomputed_pages_give_the_trainers_logprobs(family):
    """The cache holds little more than one sequence. Both passes choose their own routes."""
    if family in ("ministral", "qwen3_5_moe"):  # with a window pool, and with recurrent states
        model = tiny_families.model(family)
    else:
        model = tiny_deepseek.model() if family == "deepseek_v4" else tiny.model(family)
    params = (tiny_deepseek if family == "deepseek_v4" else tiny).params(model)
    bench = Bench(model, params, pages=20, window_pages=8, stop_tokens=())
    gap = largest_gap(model, params, bench.run(conversations()))
    print(f"{family}: largest gap {gap:.1e}; {bench.metrics}")
    assert gap < (3e-4 if family == "qwen3_5_moe" else 1e-4)  # A recurrence carries its rounding along.
    assert bench.metrics["sampler/prefix_hit_rate"] > 0.2 and bench.metrics["sampler/page_use"] == 1
    assert bench.metrics["sampler/preemptions"] > 0


@pytest.mark.parametrize(
    ("mesh", "shard_weights"),
    [
        ({}, False),
        *[({"data": 2, "tensor": 2, "expert": 2, "context": 2}, False)] * MANY_DEVICES,
        *[({"data": 8, "expert": 2}, True)] * MANY_DEVICES,
    ],
    ids=str,
)
def test_a_mixture_of_experts_is_served_on_any_mesh_and_records_its_routes(mesh, shard_weights):
    model, one_device = tiny.model("qwen3_moe", **mesh), tiny.model("qwen3_moe")
    bench = Bench(model, slots=8, record_routes=True, shard_weights=shard_weights, pages=20)
    sequences = bench.run(conversations(turns=2))
    assert largest_gap(one_device, tiny.params(one_device), sequences, replay=(2, 2, 8)) < 1e-4
    if shard_weights:
        assert bench.engine.devices.model.layout.mesh.shape.items() >= {"expert": 8, "tensor": 2}.items()


@pytest.mark.skipif(not MANY_DEVICES, reason="needs several devices")
def test_deepseek_is_served_on_several_shards():
    model, one_device = tiny_deepseek.model(context=2, tensor=2), tiny_deepseek.model()
    sequences = Bench(model, tiny_deepseek.params(model)).run(conversations(turns=2))
    assert largest_gap(one_device, tiny_deepseek.params(one_device), sequences) < 1e-4


def test_a_run_repeats_exactly_and_tokens_depend_on_neither_slots_pages_nor_timing(bench):
    first, again = bench.run(conversations()), bench.run(lambda sampler: conversations()(sampler)[::-1])[::-1]
    cramped = Bench(tiny.model(), slots=3, pages=16).run(conversations())
    for a, b, c in zip(first, again, cramped, strict=True):
        assert a.response.tolist() == b.response.tolist() == c.response.tolist()
        assert a.logprobs.tobytes() == b.logprobs.tobytes()
    prompt, late = bench.run(pairs()), bench.run(pairs(delay=lambda key: 0.01 * (6 - key[0])))
    assert [sequence.response.tolist() for sequence in prompt] == [sequence.response.tolist() for sequence in late]
    assert first[0].response.tolist() != first[1].response.tolist()


def test_a_prompt_and_a_common_beginning_are_prefilled_once(bench):
    bench.run(pairs())
    # A prompt's last token is decoded, not prefilled.
    assert bench.metrics["sampler/prefilled_tokens"] == 49 + 2 + 0 + 0 + 48 + 74


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v4"])
def test_eight_turns_prefill_only_their_new_tokens(bench, family):
    if family == "deepseek_v4":
        bench = Bench(tiny_deepseek.model(), tiny_deepseek.params(tiny_deepseek.model()), slots=12)
    bench.run(conversations(turns=8, tokens=12))
    new_tokens = sum(map(len, PROMPTS)) + 2 * len(PROMPTS) * 7 * 5
    print(f"{family}: {bench.metrics['sampler/prefilled_tokens']} prefilled, {new_tokens} new")
    assert 0.85 * new_tokens < bench.metrics["sampler/prefilled_tokens"] <= new_tokens


def test_slots_are_refilled_and_passes_narrow_as_sequences_finish(bench, monkeypatch):
    passes, decode = [], bench.engine.devices.decode

    def recording(width, batches):
        passes.append((width, int(batches[0][0].live.sum())))
        return decode(width, batches)

    monkeypatch.setattr(bench.engine.devices, "decode", recording)
    bench.run(pairs(PROMPTS * 4))
    live = [count for _, count in passes]
    assert live.count(12) > 4 and live == sorted(live, reverse=True), "a slot was idle while requests were waiting"
    assert all(width == (12 if count > 8 else 8) for width, count in passes) and passes[-1][0] == 8


def test_each_request_has_its_own_length_temperature_and_stop_strings(bench):
    def one(sampling):
        return lambda sampler: [sampler.generate(PROMPTS[0], sampling, (5, 0))]

    (whole,) = bench.run(one(SAMPLING))
    text = letters(whole.response)
    string = text[30:35]  # across two bursts
    assert len(text) > 40 and text.index(string) == 30
    changes = [{"max_new_tokens": 3}, {"stop": ("never", string)}, {"temperature": 0}, {"top_p": 1e-6}]
    samplings = [dataclasses.replace(SAMPLING, **change) for change in changes]
    short, stopped, greedy, narrow = bench.run(lambda sampler: [one(each)(sampler)[0] for each in samplings])
    assert (letters(short.response), short.finish_reason) == (text[:3], "length")
    assert (letters(stopped.response), stopped.finish_reason, stopped.stop_string) == (text[:35], "stop", string)
    assert greedy.response.tolist() == narrow.response.tolist() != whole.response.tolist()


def test_new_weights_reach_a_repeated_prompt_with_no_compile(bench, monkeypatch):
    bench.run(pairs(PROMPTS[:1]))
    changed, compiles = tiny.params(bench.model, seed=1), CompileCounter()

    async def both_versions(sampler):
        await asyncio.gather(*pairs()(sampler))
        monkeypatch.setattr(bench, "params", changed)
        await sampler.publish(3)
        return await asyncio.gather(*pairs()(sampler))

    (sequences,) = bench.run(lambda sampler: [both_versions(sampler)])
    assert compiles.take() == 0
    assert largest_gap(bench.model, changed, sequences) < 1e-4
    assert set(sequences[0].versions) == {3}


def test_cancelled_requests_give_up_their_pages(bench):
    async def abandon(sampler):
        tasks = [asyncio.create_task(episode) for episode in pairs(PROMPTS * 4)(sampler)]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        assert sum(task.cancel() for task in tasks) > 24
        return await sampler.generate(PROMPTS[1], SAMPLING, (1, 0, 0))

    (sequence,) = bench.run(lambda sampler: [abandon(sampler)])
    assert bench.engine._schedulers[0].table.available == bench.spec.pages
    assert sequence.response.tolist() == bench.run(pairs())[2].response.tolist()


def test_a_request_between_two_steps_is_refused_and_harms_no_other(bench):
    async def late(sampler):
        await sampler.release()
        with pytest.raises(EpisodeFailed, match="between two steps"):
            await sampler.generate(PROMPTS[0], SAMPLING, (0, 0, 0))
        await sampler.publish(1)
        return await sampler.generate(PROMPTS[0], SAMPLING, (0, 0, 0))

    assert set(bench.run(lambda sampler: [late(sampler)])[0].versions) == {1}


def test_the_samplers_own_error_is_not_taken_for_an_episodes(bench, monkeypatch):
    monkeypatch.setattr(bench.engine.devices, "decode", lambda *_: {}["slot"])
    with pytest.raises(SamplerFailed, match="KeyError"):
        bench.run(pairs())


@pytest.mark.skipif(not MANY_DEVICES, reason="needs several devices")
def test_a_response_that_moves_to_another_shard_keeps_its_tokens_and_routes(monkeypatch):
    """One shard gets the long group, and has pages for only one of its responses."""
    one_device = tiny.model("qwen3_moe")
    bench = Bench(tiny.model("qwen3_moe", data=2), slots=8, record_routes=True, pages=16, stop_tokens=())
    moved, add = [], Scheduler.add
    monkeypatch.setattr(Scheduler, "add", lambda own, new: (moved.extend(g.sampled for g in new), add(own, new)))

    def requests(sampler):
        samplings = [dataclasses.replace(SAMPLING, max_new_tokens=tokens) for tokens in (170, 70)]
        return [sampler.generate(PROMPTS[i], samplings[i], (i, n, 0)) for i in range(2) for n in range(3)]

    sequences = bench.run(requests)
    assert any(moved) and [len(sequence.response) for sequence in sequences] == [170] * 3 + [70] * 3
    assert largest_gap(one_device, tiny.params(one_device), sequences, replay=(2, 2, 8)) < 1e-4


def test_a_request_that_cannot_fit_is_refused(bench):
    with pytest.raises(UserError, match="does not fit"):
        bench.run(pairs([np.ones(171, int)]))
