import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.data.types import Problem
from jaxrl.errors import Stopped
from jaxrl.rewards.types import Score
from jaxrl.rollout.types import Attempt, Group
from jaxrl.trainer.evaluation import Evaluation, Evaluator
from tests import tiny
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
