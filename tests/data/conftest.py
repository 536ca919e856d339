import asyncio
import textwrap

import pytest

from jaxrl.config import RewardConfig
from jaxrl.data.scoring import Scorer
from jaxrl.data.types import Response


@pytest.fixture(scope="session")
def byte_tokenizer():
    """Makes a tokenizer with one token per byte, whose `decode` shows the exact prompt."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    def make(template="{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[go]", adds=None):
        symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        if adds:
            core.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
        return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)

    return make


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
