import zlib

import numpy as np
import pytest

from jaxrl.config import AlgorithmConfig, Config, DelethinkConfig, RewardConfig, RolloutConfig
from jaxrl.errors import UserError
from jaxrl.learner.batches import make_batches
from jaxrl.planning import shapes
from jaxrl.rewards.scoring import Scorer
from jaxrl.rollout.limits import limits
from tests import tiny
from tests.rollout import scripted

PROMPTS, SAMPLES, CONTEXT = ([1, 5, 6], [1], [1, 9, 8, 7, 6, 5]), 6, 20
variants = pytest.mark.parametrize(
    ("budget", "head", "tail"), [("response", 3, 7), ("context", 3, 7), ("response", 0, 10), ("context", 4, 0)]
)


@pytest.fixture(scope="module")
def chat(tiny_folder):
    return scripted.chat_of(tiny_folder)


def configure(*settings, **more):
    rollout = RolloutConfig(episode="delethink", prompts_per_step=3, samples_per_prompt=SAMPLES, max_new_tokens=CONTEXT)
    return Config(rollout=rollout, delethink=DelethinkConfig(*settings, **more))


def next_token(key, seen):
    """Any change in what the model sees changes all that it says."""
    digest = zlib.crc32(repr((key, seen)).encode())
    return tiny.EOS if digest % 41 == 0 else 2 + digest % 90


def sample(config, chat, **options):
    sampler = scripted.Scripted(lambda key, prompt, made: next_token(key[3:], prompt + made))
    return scripted.run(config, sampler, chat, PROMPTS, samples=SAMPLES, **options), sampler.requests


def token_by_token(question, number, chunks, budget, head, tail):
    """The whole trace, the prompt of each chunk, and what the model sees at the end."""
    trace, window, prompts = [], [], [question]
    while tiny.EOS not in trace:
        if len(window) + len(question) * (budget == "context") == CONTEXT:
            if len(prompts) == chunks:
                break
            window = [token for i, token in enumerate(trace) if i < head or i >= len(trace) - tail]
            prompts.append(question + window)
        trace.append(next_token((number, len(prompts) - 1), question + window))
        window = [*window, trace[-1]]
    return trace, prompts, window


@variants
def test_chunks_match_a_reference_and_each_token_is_trained_once(chat, budget, head, tail):
    config = configure(4, head, tail, budget)
    config.algorithm = AlgorithmConfig(reduction="trajectory_mean", mini_batches=2)
    (groups, requests), traces = sample(config, chat), []
    for question, group in zip(PROMPTS, groups, strict=True):
        most = limits(config, len(question))
        for number, attempt in enumerate(group.attempts):
            trace, prompts, window = token_by_token(question, number, 4, budget, head, tail)
            made = attempt.trajectory.sequences
            assert [chunk.prompt.tolist() for chunk in made] == prompts
            assert np.concatenate([chunk.response for chunk in made]).tolist() == trace
            assert attempt.score.reward == sum(window)
            assert attempt.trajectory.truncated == (tiny.EOS not in trace)
            if tiny.EOS not in trace:
                assert most == (len(prompts[-1]), len(question + window), 4, len(trace))
            traces.append(trace)
    assert len({key for key, _, _ in requests}) == len(requests)
    assert {(len(a.trajectory.sequences) > 1, a.trajectory.truncated) for g in groups for a in g.attempts} == {
        (False, False),
        (True, False),
        (True, True),
    }

    batches, _ = make_batches(groups, 1, config, shapes.packing_spec(config, tiny.model(), 6))
    trained = []
    for batch in batches:
        micro = batch.micro
        for i in np.flatnonzero(batch.lengths):
            own = micro.loss_mask & (micro.trajectory == i)
            assert sorted(micro.offset[own]) == list(range(batch.lengths[i]))
            trained.append(micro.targets[own][np.argsort(micro.offset[own])].tolist())
    assert trained == traces
    rewards = np.array([[score.reward for score in group.scores] for group in groups])
    wanted = (rewards - rewards.mean(1, keepdims=True)) / rewards.std(1, ddof=1, keepdims=True)
    assert np.concatenate([b.advantages[b.lengths > 0] for b in batches]) == pytest.approx(wanted.ravel(), abs=1e-5)


def test_evaluation_thinks_on_for_more_chunks_and_a_reward_can_see_them_all(chat):
    config = configure(2, 3, 7, reward_sees="trace")
    config.eval.chunks = 5
    for evaluating, chunks in ((False, 2), (True, 5)):
        attempts = sample(config, chat, evaluating=evaluating)[0][0].attempts
        assert max(len(attempt.trajectory.sequences) for attempt in attempts) == chunks
        for number, attempt in enumerate(attempts):
            assert attempt.score.reward == sum(token_by_token(PROMPTS[0], number, chunks, "response", 3, 7)[0])


def test_a_prompt_that_leaves_later_chunks_no_room_is_refused():
    config, arch = configure(4, 3, 7, "context"), tiny.model().arch
    assert shapes.sampling_limits(config, arch, 9).prompt == 19
    with pytest.raises(UserError, match="leave no room"):
        shapes.sampling_limits(config, arch, 10)


def test_think_math_grades_what_follows_the_tag_in_the_last_carry_and_chunk(chat):
    config, scorer = configure(2, 2, 6), Scorer(RewardConfig("think_math"))
    traces = {
        (r"</think>\boxed{42}</s>",): 1,
        ("." * 15 + "</thi", "nk>It is 42</s>"): 1,  # the tag spans the chunks, and the carry holds its start
        ("</think>" + "." * 12, "42</s>"): 0,  # it has left the carry
        (r"\boxed{42}</s>",): 0,
        (r"\boxed{42}</think></s>",): 0,
        ("42</think>41</s>",): 0,
        ("." * 20, "</think>42.."): 1,  # cut off, and scored the same way
    }
    try:
        groups = [scripted.run(config, scripted.saying(chat, *chunks), chat, scorer=scorer)[0] for chunks in traces]
    finally:
        scorer.close()
    assert [group.scores[0].reward for group in groups] == list(traces.values())
