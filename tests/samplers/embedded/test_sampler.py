import asyncio
import dataclasses
from operator import attrgetter

import jax
import numpy as np
import pytest

from jaxrl.config import Config, RolloutConfig
from jaxrl.errors import UserError
from jaxrl.learner.packing import pack
from jaxrl.learner.step import batch_logprobs
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.embedded.decoder import Decoder, DecoderSpec
from jaxrl.samplers.embedded.sampler import EmbeddedSampler
from jaxrl.samplers.types import Sampling
from jaxrl.telemetry.compiles import CompileCounter
from tests import tiny, tiny_deepseek

STOPS = (0, 7)
SAMPLING = Sampling(70, temperature=0.6, top_p=0.8)
RNG = np.random.default_rng(0)
SYSTEM = RNG.integers(tiny.VOCAB, size=30)
# A common beginning, a prompt that is another's beginning, a single token, and more than one prefill holds.
PROMPTS = [np.append(SYSTEM, RNG.integers(tiny.VOCAB, size=n)) for n in (20, 3, 0)] + [
    RNG.integers(tiny.VOCAB, size=n) for n in (1, 55, 58)
]


class Devices:
    """A worker with no trainer, which records its commands."""

    def __init__(self, model, slots=4, params=None, **changes):
        layout, self.params, self.calls = model.layout, params or tiny.params(model), []
        spec = DecoderSpec(slots, 58, 128, 128 * layout.context, layout.rows, layout.context, tiny.VOCAB, STOPS)
        self.spec = dataclasses.replace(spec, **changes)
        self.decoder = Decoder(model, self.spec)

    def publish(self):
        self.decoder.take(self.params)

    async def call(self, method, *arguments):
        self.calls.append((method, arguments))
        await asyncio.sleep(0)
        return attrgetter(method)(self)(*arguments)

    def sample(self, prompts=PROMPTS, sampling=SAMPLING, delay=lambda key: 0, version=0):
        async def episode(sampler, prompt, key):
            await asyncio.sleep(delay(key))
            return await sampler.generate(prompt, sampling, key)

        async def run():
            sampler = EmbeddedSampler(self.call, self.spec)
            await sampler.publish(version)
            episodes = [episode(sampler, prompt, (i, n)) for i, prompt in enumerate(prompts) for n in range(2)]
            return await asyncio.gather(*map(sampler.start, episodes))

        return asyncio.run(run())


def largest_gap(model, params, sequences, replay=None):
    spec = tiny.packing(model, 256, replay=replay)
    batch = pack([Trajectory((sequence,)) for sequence in sequences], np.ones(len(sequences)), spec)
    config = Config(rollout=RolloutConfig(temperature=SAMPLING.temperature))
    trainer = np.asarray(jax.jit(lambda batch: batch_logprobs(model, config, params, batch))(batch))
    return np.abs(trainer - batch.micro.sampler_logprobs)[batch.micro.loss_mask].max()


@pytest.fixture(scope="module")
def devices():
    return Devices(tiny.model())


def test_logprobs_match_the_trainer_under_temperature_and_top_p(devices):
    sequences = devices.sample()
    assert largest_gap(devices.decoder.model, devices.params, sequences) < 1e-4
    assert {sequence.finish_reason for sequence in sequences} == {"stop", "length"}
    for sequence in sequences:
        assert not np.isin(sequence.response[:-1], STOPS).any()
        assert sequence.response[-1] in STOPS if sequence.finish_reason == "stop" else len(sequence.response) == 70


@pytest.mark.parametrize(
    ("mesh", "shard_weights"),
    [
        ({}, False),
        *[({"data": 2, "tensor": 2, "expert": 2, "context": 2}, s) for s in (False, True) if jax.device_count() > 8],
    ],
    ids=str,
)
def test_a_mixture_of_experts_is_served_on_any_mesh_and_records_its_routes(mesh, shard_weights):
    devices = Devices(tiny.model("qwen3_moe", **mesh), slots=8, record_routes=True, shard_weights=shard_weights)
    sequences, one_device = (
        devices.sample(sampling=dataclasses.replace(SAMPLING, max_new_tokens=36)),
        tiny.model("qwen3_moe"),
    )
    assert largest_gap(one_device, tiny.params(one_device), sequences, replay=(2, 2, 8)) < 1e-4


def test_deepseek_decodes_from_its_compressed_caches_as_the_full_pass_does():
    """Slots are reused, and prompts end inside blocks. Both passes choose their own routes."""
    model = tiny_deepseek.model(**{"context": 2} if jax.device_count() > 1 else {})
    devices = Devices(model, params=tiny_deepseek.params(model), share_prefixes=False)
    sequences = devices.sample()
    gap = largest_gap(model, devices.params, sequences)
    print(f"largest gap {gap:.1e}")
    assert gap < 1e-4 and max(len(sequence.response) for sequence in sequences) == 70


def test_results_depend_on_neither_slots_nor_timing(devices):
    first, late = devices.sample(), devices.sample(delay=lambda key: 0.01 * (6 - key[0]))
    wider = Devices(tiny.model(), slots=12, share_prefixes=False).sample()
    for a, b, c in zip(first, late, wider, strict=True):
        assert a.response.tolist() == b.response.tolist() == c.response.tolist()
        assert a.logprobs.tobytes() == b.logprobs.tobytes()
    assert first[0].response.tolist() != first[1].response.tolist()


def test_each_prompt_is_prefilled_once_and_slots_are_refilled(devices):
    devices.calls.clear()
    devices.sample()
    prefills = [arguments[0] for method, arguments in devices.calls if method == "decoder.prefill"]
    assert len(prefills) == 2
    assert sum((rows.positions > 0).sum() for rows in prefills) == 48 + 2 + 0 + 0 + 53 + 56
    running = [
        (slots.remaining > 0).sum()
        for m, (slots, *rest) in (c for c in devices.calls if c[0] == "decoder.decode")
        if rest[0]
    ]
    assert len(running) > 2 and set(running) == {4}, "a slot was idle while requests were waiting"


def test_new_weights_reach_a_repeated_prompt_with_no_compile(devices):
    model, before = devices.decoder.model, devices.params
    devices.sample()
    devices.params, compiles = tiny.params(model, seed=1), CompileCounter()
    try:
        sequences = devices.sample(PROMPTS[::-1], version=3)
        assert compiles.take() == 0
        assert largest_gap(model, devices.params, sequences) < 1e-4
        assert set(sequences[0].versions) == {3}
    finally:
        devices.params = before


def test_a_request_that_cannot_fit_is_refused(devices):
    with pytest.raises(UserError, match="does not fit"):
        devices.sample([np.ones(59, int)])
