import pickle

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from jaxrl.data.text import decoder_of, text_of


def tokenizer_with(decoder, model, **options):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġthe", "âī", "Ġ.", "ðŁĺ", "ĊĊ", "▁a"]
    symbols += ["<0xC3>", "<0xA9>"]
    vocab = {symbol: index for index, symbol in enumerate(symbols)}
    core = Tokenizer(models.BPE(vocab, []) if model == "bpe" else models.WordLevel(vocab, "?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoder
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end▁of▁text|>", **options)
    tokenizer.add_tokens(["<think>", "two words", "café", "\n\n\n"])
    return tokenizer


@pytest.mark.parametrize(
    ("decoder", "model", "tidy"),
    [
        (decoders.ByteLevel(), "bpe", False),
        (decoders.ByteLevel(), "bpe", True),
        (decoders.ByteLevel(), "words", True),
        (decoders.Metaspace(), "bpe", False),
        (decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]), "bpe", False),
        (decoders.Metaspace(), "words", True),
    ],
)
def test_text_is_the_tokenizers_own_even_for_broken_characters_and_unknown_ids(decoder, model, tidy):
    tokenizer = tokenizer_with(decoder, model, clean_up_tokenization_spaces=tidy)
    in_worker = pickle.loads(pickle.dumps(decoder_of(tokenizer)))
    assert (in_worker is None) == (model == "words")
    rng = np.random.default_rng(0)
    for length in (0, 20_000, *[3] * 200):
        tokens = rng.integers(len(tokenizer) + 5, size=length, dtype=np.int32)
        assert text_of(tokenizer, tokens) == tokenizer.decode(tokens.tolist())
        assert in_worker is None or in_worker(tokens) == tokenizer.decode(tokens.tolist())
