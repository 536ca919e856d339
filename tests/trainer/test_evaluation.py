import asyncio
import math
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.config import Config, ModelConfig
from jaxrl.data.types import Problem
from jaxrl.errors import Stopped
from jaxrl.planning.estimate import usable_memory
from jaxrl.planning.sampler_size import sampler_memory, sampler_spec
from jaxrl.rewards.types import Score
from jaxrl.rollout.types import Attempt, Group
from jaxrl.trainer.evaluation import Evaluation, Evaluator
from jaxrl.trainer.untrained import can_read_untrained_again
from tests import tiny, tiny_families
from tests.rollout import chatting


def held_out(name, score):
    problem = Problem(0, np.array([5]), "", {})
    group = Group(0, problem, (Attempt(tiny.trajectory([5], [6]), "", score, "" if score else "the judge is down"),))
    runner = SimpleNamespace(
        sampler=SimpleNamespace(ready=lambda _: asyncio.sleep(0)),
        run=lambda *_: asyncio.sleep(0, [group]),
        samples=1,
        chat=chatting.make_chat(),
    )
    return Evaluation(name, runner, [problem])


def test_one_tasks_outage_costs_only_its_own_accuracy_unless_it_is_so_from_the_start():
    evaluator = Evaluator([held_out("judged", None), held_out("sums", Score(1, True, {}))], 0, {"judged": 1, "sums": 1})
    metrics, _ = asyncio.run(evaluator.run(10))
    assert (metrics["task/judged/eval_accuracy"], metrics["task/sums/eval_accuracy"]) == (None, 1)
    assert "eval/accuracy" not in metrics
    with pytest.raises(Stopped, match=r"every response of the evaluation on judged\. The first: the judge is down"):
        asyncio.run(evaluator.run(0))


def test_line_0_waits_for_step_1_only_if_its_weights_stay_and_fit_beside_the_samplers():
    model = tiny_families.model("mistral", platform="tpu")
    spec = sampler_spec(Config(), model, 64, ())
    sampler, _ = sampler_memory(model, spec)
    in_float32 = 4 * sum(math.prod(weight.shape) for weight in model.weights.values())

    def with_room_for(copies):
        """Beside the weights, Adam's two moments and a sampler without its cache."""
        usable = (3 + copies) * in_float32 + sampler["sampler_weights"] + sampler["activations"]
        return np.interp(usable, [usable_memory(model, 0), usable_memory(model, 2**40)], [0, 2**40])

    assert can_read_untrained_again(Config(), model, spec, with_room_for(1.1))
    assert not can_read_untrained_again(Config(), model, spec, with_room_for(0.9))
    assert can_read_untrained_again(Config(), model, None, with_room_for(0.9))
    assert not can_read_untrained_again(Config(model=ModelConfig(init_from="run")), model, spec, with_room_for(9))
