"""The real sampler, router, schedulers and page tables at a pod's sizes, over devices that compute nothing."""

import asyncio
from collections import Counter

import numpy as np
import pytest

from jaxrl.hosts.remote import Remote
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.turns import Turns
from jaxrl.samplers.embedded import engine, inputs, page_table
from jaxrl.samplers.embedded.programs import Burst
from jaxrl.samplers.embedded.router import Router
from jaxrl.samplers.embedded.sampler import EmbeddedSampler
from jaxrl.samplers.embedded.spec import BURST, SamplerSpec
from jaxrl.samplers.types import Sampling
from tests.samplers.embedded.bench import letters

VOCAB = 1000


class CountingDevices:
    weights = None

    def __init__(self, shards):
        self.shards, self.counts, self.random = list(range(shards)), Counter(), np.random.default_rng(0)

    def load(self, params):
        pass

    def copy(self, copies):
        pass

    def prefill(self, batches):
        self.counts["prefills"] += 1
        return dict.fromkeys(batches)

    def decode(self, width, batches):
        def goes_on(steps):
            return any((own.remaining > steps).sum() > own.pause_at[0] for _, own in batches.values())

        def burst(settings):
            tokens = self.random.integers(VOCAB, size=(width, BURST), dtype=np.int32)
            return Burst(tokens, np.zeros((width, BURST), np.float32), None, np.minimum(settings.remaining, steps))

        steps = next((steps for steps in range(BURST) if not goes_on(steps)), BURST)
        self.counts["steps"] += steps
        return {shard: burst(settings) for shard, (_, settings) in batches.items()}


@pytest.fixture
def simulate(monkeypatch):
    def simulate(episodes, shards=1, **sizes):
        devices = CountingDevices(shards)
        monkeypatch.setattr(engine, "Devices", lambda *_: devices)
        spec = SamplerSpec(**{"page_size": 32, "prefill_chunk": 2048, "vocab": VOCAB, "stop_tokens": ()} | sizes)

        async def run():
            sampler = EmbeddedSampler(Remote.local(engine.Engine(None, spec, dict, letters)), spec)
            await sampler.publish(0)
            return await asyncio.gather(*episodes(sampler)), sampler.take_metrics() | devices.counts

        return asyncio.run(run())

    return simulate


def conversations(count, **options):
    """Eight turns, with a wait of uneven length for a tool before each."""

    async def episode(sampler, number):
        random = np.random.default_rng(number)
        turns = Turns(sampler, Sampling(4000), (number,), Chat(None, None))
        sequence = await turns.generate(random.integers(VOCAB, size=100), random.integers(100, 300), **options)
        for _ in range(7):
            for _ in range(random.integers(2000)):
                await asyncio.sleep(0)
            given = random.integers(VOCAB, size=20)
            sequence = await turns.extend(sequence, given, random.integers(100, 300), **options)
        return sequence

    return lambda sampler: [episode(sampler, number) for number in range(count)]


@pytest.mark.parametrize("snapshots", [0, 32 + 8])
def test_episodes_that_are_away_at_their_tools_prefill_only_new_tokens(simulate, snapshots):
    _, metrics = simulate(conversations(32), slots=8, pages=4000, longest_sequence=4100, snapshots=snapshots)
    assert metrics["sampler/prefilled_tokens"] <= 32 * (100 + 7 * 20)


def test_with_states_a_stop_string_costs_one_more_prefill_of_its_own_turn(simulate):
    sequences, metrics = simulate(conversations(32, stop="a"), slots=8, pages=4000, longest_sequence=4100, snapshots=40)
    assert metrics["sampler/prefilled_tokens"] <= sum(len(each.prompt) + len(each.response) for each in sequences)


def test_admission_compares_a_prompt_with_few_others_however_many_are_cached(simulate, monkeypatch):
    comparisons, compare = [], page_table.common_length
    monkeypatch.setattr(page_table, "common_length", lambda *pair: comparisons.append(1) or compare(*pair))
    prompts = np.random.default_rng(0).integers(VOCAB, size=(400, 100))
    prompts[:, :40] = prompts[0, :40]

    def requests(sampler):
        return [sampler.generate(prompt, Sampling(4), (i, 0)) for i, prompt in enumerate(prompts)]

    _, metrics = simulate(requests, slots=64, pages=4000, longest_sequence=128)
    assert len(comparisons) < 20 * len(prompts) and metrics["sampler/prefix_hit_rate"] > 0.35


def test_shards_with_long_groups_hand_requests_to_idle_ones(simulate, monkeypatch):
    random = np.random.default_rng(0)
    lengths = np.minimum(random.lognormal(6.6, 0.7, (32, 1)) * random.lognormal(0, 0.3, (32, 16)), 4000).astype(int)
    prompts = random.integers(VOCAB, size=(32, 90))

    def requests(sampler):
        return [sampler.generate(prompts[i], Sampling(n), (i, j, 0)) for (i, j), n in np.ndenumerate(lengths)]

    sizes = {"shards": 8, "slots": 64, "pages": 480, "longest_sequence": 4096}
    sequences, moving = simulate(requests, **sizes)
    monkeypatch.setattr(Router, "rebalance", lambda *_: [])
    _, staying = simulate(requests, **sizes)
    assert [len(sequence.response) for sequence in sequences] == lengths.ravel().tolist()
    assert moving["steps"] < 0.8 * staying["steps"]


def test_page_use_is_the_peak_even_of_responses_that_end_in_one_burst(simulate):
    def requests(sampler):
        return [sampler.generate(np.array([i]), Sampling(BURST), (i, 0)) for i in range(8)]

    assert simulate(requests, slots=8, pages=10, longest_sequence=64)[1]["sampler/page_use"] == 0.8


def windowed(window, sequences, prefill_chunk=2048):
    """A window pool for one prefill, and for so many sequences to decode."""
    return {"window": window, "window_pages": (window + prefill_chunk) // 32 + 2 + sequences * (window // 32 + 2)}


def test_a_32k_sequence_holds_one_window_of_pages_whatever_its_length(simulate, monkeypatch):
    held, make_batch = [], inputs.decode_batch

    def decode_batch(chosen, *sizes):
        held.extend(len(running.allocation.window_pages) for running in chosen)
        return make_batch(chosen, *sizes)

    monkeypatch.setattr(inputs, "decode_batch", decode_batch)
    prompt = np.random.default_rng(0).integers(VOCAB, size=12000)
    sizes = {"slots": 8, "pages": 1025, "longest_sequence": 32768, **windowed(1024, sequences=0)}
    (sequence,), metrics = simulate(lambda sampler: [sampler.generate(prompt, Sampling(20768), (0, 0))], **sizes)
    assert len(sequence.response) == 20768 and metrics["sampler/prefilled_tokens"] == 11999
    assert len(held) == 649 and max(held) <= 1024 // 32 + 2


def test_with_windows_a_group_and_a_system_prompt_are_still_prefilled_once(simulate):
    """There are more requests than slots, and their prompts would fill the window pool several times."""
    prompts = np.random.default_rng(0).integers(VOCAB, size=(12, 9000))
    prompts[:, :5000] = prompts[0, :5000]

    def requests(sampler):
        return [sampler.generate(prompts[i], Sampling(300 + 40 * j), (i, j, 0)) for i, j in np.ndindex(12, 8)]

    _, metrics = simulate(requests, slots=8, pages=4000, longest_sequence=9700, **windowed(128, sequences=36))
    assert metrics["sampler/prefilled_tokens"] <= 2 * 5000 + 12 * (4000 + 32)


@pytest.mark.parametrize("stop", [(), "a"])
def test_with_windows_episodes_at_their_tools_prefill_only_new_tokens_even_after_a_stop_string(simulate, stop):
    sizes = {"slots": 8, "pages": 4000, "longest_sequence": 4100, **windowed(128, sequences=2 * 32)}
    _, metrics = simulate(conversations(32, stop=stop), **sizes)
    assert metrics["sampler/prefilled_tokens"] <= 32 * (100 + 7 * 20)


def test_every_request_finishes_in_the_smallest_window_pool(simulate):
    """The prompts share their beginning, so a window moves on from pages that others hold."""
    prompts = np.random.default_rng(0).integers(VOCAB, size=(12, 900))
    prompts[:, :300] = prompts[0, :300]

    def requests(sampler):
        return [sampler.generate(prompt[: 300 + 50 * i], Sampling(400), (i, 0)) for i, prompt in enumerate(prompts)]

    for sequences in (0, 1, 2):
        sizes = {"slots": 8, "pages": 400, "longest_sequence": 1300, **windowed(256, sequences, prefill_chunk=64)}
        finished, metrics = simulate(requests, prefill_chunk=64, **sizes)
        assert [len(sequence.response) for sequence in finished] == [400] * 12 and metrics["sampler/page_use"] > 0.7
