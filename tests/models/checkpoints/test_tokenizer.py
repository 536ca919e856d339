import base64
import json

import pytest

from jaxrl.models.checkpoints.tokenizer import KIMI_PIECES, load_tokenizer


def test_kimis_tokenizer_gives_tiktokens_ids_and_runs_none_of_its_code(tmp_path, monkeypatch):
    tiktoken = pytest.importorskip("tiktoken")
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    text = "Hello世界 it's camelCase, I'M 12345 Привет!\n\n  x"
    # Every pair of neighbouring bytes merges, so any other cut of the text gives other ids.
    pairs = dict.fromkeys(text.encode()[i : i + 2] for i in range(len(text.encode()) - 1))
    ranks = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *pairs])}
    special = {"[BOS]": len(ranks), "[EOS]": len(ranks) + 1, "<|im_end|>": len(ranks) + 4}
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('never run')")
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {number: {"content": token, "special": True} for token, number in special.items()},
        "additional_special_tokens": ["<|im_end|>"],
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(tmp_path, "Kimi", None)
    oracle = tiktoken.Encoding("tiny", pat_str=KIMI_PIECES, mergeable_ranks=ranks, special_tokens=special)
    ids = oracle.encode(f"{text}<|im_end|>", allowed_special="all")
    assert tokenizer.encode(f"{text}<|im_end|>") == ids
    assert tokenizer.decode(ids) == f"{text}<|im_end|>"
    assert tokenizer.eos_token_id == special["[EOS]"]
