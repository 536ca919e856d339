import asyncio
import textwrap

import pytest

from jaxrl.config import RewardConfig
from jaxrl.rewards.scoring import Scorer
from jaxrl.rewards.types import Response


@pytest.fixture(autouse=True)
def datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets-cache")


@pytest.fixture
def user_scorer(tmp_path):
    """Makes a scorer from the source of a file that defines `reward`."""
    scorers = []

    def make(source, **settings):
        path = tmp_path / f"reward{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text(textwrap.dedent(source))
        scorers.append(Scorer(RewardConfig(name=f"{path}:reward", **settings)))
        return scorers[-1]

    yield make
    for scorer in scorers:
        scorer.close()


@pytest.fixture(scope="session")
def score_all():
    """Scores (text, label) pairs at once. A failure is returned in its score's place."""

    def run(scorer, pairs):
        async def gather():
            calls = [scorer.score(Response(text, [], "stop", label, {})) for text, label in pairs]
            return await asyncio.gather(*calls, return_exceptions=True)

        return asyncio.run(gather())

    return run
