"""Episodes that wait for other things than the sampler, on the real embedded one."""

import asyncio
import threading
import time

import numpy as np
import pytest

from jaxrl.data.types import Problem
from jaxrl.rollout.groups import GroupRunner
from jaxrl.rollout.tool_threads import ToolThreads
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.types import Sampling
from jaxrl.telemetry.summaries import response_metrics
from tests import tiny
from tests.rollout import scripted
from tests.samplers.embedded.bench import Bench


@pytest.fixture(scope="module")
def run(tiny_folder):
    bench, chat = Bench(tiny.model(), slots=8), scripted.chat_of(tiny_folder)

    def run(episode, problems=8, timeout=0, **options):
        def episodes(sampler):
            asyncio.get_running_loop().set_default_executor(ToolThreads(6))
            scorer = scripted.SumScorer()
            runner = GroupRunner(sampler, scorer, chat, Sampling(60), 1, episode, timeout=timeout, **options)
            return [runner.run([(i, Problem(i, np.array([1, i], np.int32), "", {})) for i in range(problems)], (0, 1))]

        return bench.run(episodes)[0]

    return run


def test_episodes_that_hold_a_semaphore_while_sampling_finish(run):
    sandboxes = asyncio.Semaphore(4)

    async def episode(sampler, problem):
        async with sandboxes:
            return Trajectory((await sampler.extend(await sampler.generate(problem.tokens, 5), [3], 5),))

    assert [len(group.attempts) for group in run(episode)] == [1] * 8


def test_episodes_that_sample_from_threads_behind_others_finish(run):
    async def episode(sampler, problem):
        loop = asyncio.get_running_loop()

        def agent():
            return asyncio.run_coroutine_threadsafe(sampler.generate(problem.tokens, 5), loop).result()

        return Trajectory((await asyncio.to_thread(agent),))

    assert [len(group.attempts) for group in run(episode, problems=40)] == [1] * 40


def test_decoding_goes_on_while_other_episodes_are_at_their_tools(run):
    """Each tool call, at its own one of four turns, returns only when all eight have begun."""
    all_at_tools = asyncio.Barrier(8)

    async def episode(sampler, problem):
        sequence = await sampler.generate(problem.tokens, 5)
        for turn in range(4):
            if turn == problem.index % 4:
                await all_at_tools.wait()
            sequence = await sampler.extend(sequence, [3], 5)
        return Trajectory((sequence,))

    assert [len(group.attempts) for group in run(episode)] == [1] * 8


def test_an_episode_that_never_ends_is_dropped_and_counted(run):
    never = threading.Event()

    async def episode(sampler, problem):
        sequence = await sampler.generate(problem.tokens, 5)
        if problem.index == 1:
            await asyncio.to_thread(never.wait)
        while problem.index == 2:
            sequence = await sampler.reply(sequence, "Again.")
        if problem.index == 3:
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                await asyncio.Event().wait()
        return Trajectory((sequence,))

    groups = run(episode, problems=5, timeout=3)
    never.set()
    assert [len(group.attempts) for group in groups] == [1, 0, 0, 0, 1]
    assert "did not end in 3 s (rollout.episode_timeout)" in groups[1].failures[0]
    assert response_metrics(groups)["response/episode_timeouts"] == 3


def test_the_clock_of_an_episode_does_not_run_while_it_waits_to_start(run):
    sandboxes = asyncio.Semaphore(2)

    async def episode(sampler, problem):
        async with sandboxes:
            await asyncio.sleep(0.25)
            return Trajectory((await sampler.generate(problem.tokens, 1),))

    assert [len(group.attempts) for group in run(episode, problems=32, timeout=3, most_timed=2)] == [1] * 32


def test_a_task_that_an_episode_leaves_behind_samples_no_more(run):
    left, first_has_ended = [], asyncio.Event()

    async def sample_later(sampler):
        await first_has_ended.wait()
        await sampler.generate([1], 5)

    async def episode(sampler, problem):
        sequence = await sampler.generate(problem.tokens, 5)
        if problem.index == 0:
            left.append(asyncio.create_task(sample_later(sampler)))
            first_has_ended.set()  # Those that wait for this wake only after the episode has returned.
        else:
            await first_has_ended.wait()
            await asyncio.wait(left)
        return Trajectory((sequence,))

    run(episode, problems=2)
    assert str(left[0].exception()) == "its episode has ended"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens must"),
        ({"max_new_tokens": "5"}, "max_new_tokens must"),
        ({"temperature": "hot"}, "temperature must"),
        ({"stop": 5}, "stop takes"),
        ({"tokens": [10**6]}, "outside the model's vocabulary"),
        ({"tokens": [-7]}, "outside the model's vocabulary"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(run, arguments, message):
    async def episode(sampler, problem):
        await sampler.extend(await sampler.generate(problem.tokens, 1), **{"tokens": [3]} | arguments)

    with pytest.raises(ValueError, match=message):
        run(episode, problems=1)


def test_abandoned_threads_leave_room_for_others_and_the_rest_are_bounded():
    never, inside, most = threading.Event(), [], []

    def tool(number):
        inside.append(number)
        most.append(len(inside))
        time.sleep(0.002)
        inside.remove(number)
        return 1 / number

    async def main():
        asyncio.get_running_loop().set_default_executor(ToolThreads(32))
        for _ in range(40):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.to_thread(never.wait), 0.005)
        calls = asyncio.gather(*(asyncio.to_thread(tool, number) for number in range(100)), return_exceptions=True)
        return await asyncio.wait_for(calls, 60)

    results = asyncio.run(main())
    never.set()
    assert isinstance(results[0], ZeroDivisionError) and results[1:] == [1 / number for number in range(1, 100)]
    assert 1 < max(most) <= 32
