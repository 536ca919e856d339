"""Rewards that a config holds as callables."""

import contextlib
import functools
import operator
import re
from dataclasses import dataclass
from functools import partial

import pytest

from jaxrl.config import RewardConfig
from jaxrl.errors import UserError
from jaxrl.rewards.scoring import Scorer
from jaxrl.rewards.types import Score


def ratio(response, scale):
    return scale / int(response.text)


async def async_ratio(response, scale):
    return scale / int(response.text)


def closure(scale):
    return lambda response: scale / int(response.text)


@functools.singledispatch  # a decorator from another file
def decorated(response):
    return 6 / int(response.text)


@dataclass
class Judge:
    scale: float

    def __call__(self, response):
        return self.scale / int(response.text)

    async def ask(self, response):
        return self.scale / int(response.text)


class AsyncJudge:
    async def __call__(self, response):
        return 6 / int(response.text)


@pytest.mark.parametrize(
    ("function", "args", "name"),
    [
        (ratio, {"scale": 6}, "ratio"),
        (async_ratio, {"scale": 6}, "async_ratio"),
        (lambda response: async_ratio(response, 6), {}, "<lambda>"),
        (closure(6), {}, "closure.<locals>.<lambda>"),
        (decorated, {}, "decorated"),
        (partial(ratio, scale=6), {}, "partial(ratio)"),
        (partial(Judge(6)), {}, "partial(Judge)"),
        (Judge(6), {}, "Judge"),
        (Judge(6).ask, {}, "Judge.ask"),
        (AsyncJudge(), {}, "AsyncJudge"),
    ],
)
def test_a_callable_scores_and_its_failure_has_its_name_and_line(score_all, function, args, name):
    with contextlib.closing(Scorer(RewardConfig(function, args))) as scorer:
        score, failure = score_all(scorer, [("3", ""), ("0", "")])
    assert not scorer.needs_answer
    assert score == Score(2, True, {})
    assert re.fullmatch(rf"{re.escape(name)}: ZeroDivisionError: .* \(test_callables.py, line \d+\)", str(failure))


def test_a_callable_that_is_written_in_c(score_all):
    with contextlib.closing(Scorer(RewardConfig(operator.attrgetter("text")))) as scorer:
        [failure] = score_all(scorer, [("a", "")])
    assert str(failure) == "attrgetter: `reward` must be a finite number; got 'a'"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (ratio, r"Cannot call ratio\(response, scale\).*missing a required argument: 'scale'"),
        (lambda: 1, "too many positional arguments"),
        (partial(ratio, scael=1), r"Cannot call partial\(ratio\).*'scael'"),
    ],
)
def test_a_callable_that_cannot_take_a_response_is_refused_at_once(function, message):
    with pytest.raises(UserError, match=message):
        Scorer(RewardConfig(function))
