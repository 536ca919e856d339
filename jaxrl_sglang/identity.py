"""A digest by which the trainer and a server check that their token ids mean the same."""

import hashlib
import json
from pathlib import Path


def tokenizer_digest(folder: Path) -> str | None:
    """Hashes the vocabulary in `tokenizer.json`, or gives None if there is no such file.

    The rest of the file is left out, because saving a tokenizer again rewrites it.
    """
    file = folder / "tokenizer.json"
    if not file.exists():
        return None
    from tokenizers import Tokenizer

    vocabulary = Tokenizer.from_file(str(file)).get_vocab(with_added_tokens=True)
    return hashlib.sha256(json.dumps(vocabulary, sort_keys=True).encode()).hexdigest()[:16]
