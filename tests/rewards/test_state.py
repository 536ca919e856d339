import textwrap

import pytest

from jaxrl.rewards.state import inspect_reward
from jaxrl.user_code import load_function

STATELESS = """
    import functools, json, logging, re
    from dataclasses import dataclass
    from fractions import Fraction
    from numpy import mean
    from jaxrl.rewards.dapo_math import dapo_math

    PATTERN = re.compile("a")
    WORDS = ("a", frozenset("b"))
    UNUSED = []
    log = logging.getLogger("mine")

    @dataclass
    class Parsed:
        text: str
        weight: float = 1.0

        @property
        def size(self):
            return len(self.text)

    def helper(text, scale=2):
        found = []
        def add():
            nonlocal found
            found = [word for word in WORDS if PATTERN.match(text)]
        add()
        return mean([Parsed(text).size, Fraction(scale)])

    def reward(response):
        import math
        log.info(json.dumps(response.text))
        return functools.partial(helper, scale=math.pi)(response.text) + dapo_math(response)
"""


def state_of(tmp_path, code):
    (tmp_path / "reward.py").write_text(textwrap.dedent(code))
    return inspect_reward(load_function(f"{tmp_path}/reward.py:reward"), {}).state


def test_code_and_constants_are_no_state(tmp_path):
    assert state_of(tmp_path, STATELESS) == []


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("SEEN = set()\nreward = lambda r: [SEEN.add(x) for x in r]", "SEEN"),
        ("calls = 0\ndef reward(r):\n global calls\n calls += 1", "calls"),
        ("def make():\n n = 0\n def f(r):\n  nonlocal n\n  n += 1\n return f\nreward = make()", "n"),
        ("def reward(r, cache={}): ...", "reward"),
        ("def reward(r):\n reward.calls += 1\nreward.calls = 0", "reward.calls"),
        ("class Count:\n n = 0\ndef reward(r):\n Count.n += 1", "Count.n"),
        ("class Judge:\n def __call__(self, r): ...\nreward = Judge()", "Judge"),
        ("class Judge:\n def ask(self, r): ...\nreward = Judge().ask", "Judge.ask"),
        ("import functools\n@functools.cache\ndef model(): ...\nreward = lambda r: model()", "model"),
        ("add = [].append\nreward = lambda r: add(r)", "add"),
        ("MODEL = None\nreward = lambda r: MODEL(r)", "MODEL"),
        ("reward = lambda r: run.step", "run"),
        ("import tally_a\ndef reward(r):\n tally_a.total += 1", "tally_a.total"),
        ("from tally_b import count\nreward = lambda r: count()", "total"),
        ("def reward(r):\n import tally_c", "tally_c"),
        ("def reward(r):\n if not hasattr(reward, 'seen'): reward.seen = set()", "reward.seen"),
        ("import numpy\nnumpy.random.seed(0)\nreward = lambda r: numpy.random.rand()", "random"),
        ("n = 0\ndef reward(r): globals()['n'] += 1", "globals"),
    ],
)
def test_each_way_to_keep_state_is_found(tmp_path, code, name):
    (tmp_path / "tally_a.py").write_text("total = 0")
    (tmp_path / "tally_b.py").write_text("def count():\n global total\n total = 1")
    (tmp_path / "tally_c.py").write_text("")
    assert state_of(tmp_path, code) == [name]
