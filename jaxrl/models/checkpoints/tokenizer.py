"""A model's tokenizer and end tokens, from a local folder of its small files."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.files import has_tokenizer, read_json

if TYPE_CHECKING:  # slow to import
    from transformers import PreTrainedTokenizerBase

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# How Kimi K2's tokenizer cuts text before it merges bytes. Only the model's own code says so, and not its data files.
KIMI_PIECES = "|".join(
    [
        r"\p{Han}+",
        f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def load_tokenizer(folder: Path, where: str, default_template: Path | None) -> "PreTrainedTokenizerBase":
    """Loads the tokenizer, and runs none of the folder's code. One with no chat template gets `default_template`."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    if not has_tokenizer(folder):
        raise UserError(f"{where} has no tokenizer files.")
    try:
        if (folder / "tokenization_kimi.py").exists() and not (folder / "tokenizer.json").exists():
            tokenizer = _kimi_tokenizer(folder)
        else:
            # transformers fails on a config whose type only the model's own code knows.
            is_known = read_json(folder / "config.json").get("model_type") in CONFIG_MAPPING
            config = None if is_known else PreTrainedConfig()
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"Cannot load the tokenizer in {where}: {error}") from error
    if default_template and not tokenizer.chat_template:
        tokenizer.chat_template = default_template.read_text("utf-8")
    return tokenizer


def _kimi_tokenizer(folder: Path) -> "PreTrainedTokenizerBase":
    """transformers converts a `tiktoken.model`, but takes it to cut text as Llama 3 does."""
    from tokenizers import Regex, pre_tokenizers
    from transformers import TokenizersBackend

    tokenizer = TokenizersBackend.from_pretrained(folder, vocab_file=str(folder / "tiktoken.model"))
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(KIMI_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def end_tokens(folder: Path) -> set[int]:
    """The ids that the model's own files say end a response."""
    files = [folder / name for name in ("config.json", "generation_config.json")]
    return {token for file in files if file.exists() for token in eos_ids(read_json(file))}


def eos_ids(config: Mapping[str, Any]) -> list[int]:
    """A config's `eos_token_id`: one id, several or none. A multimodal config may leave it to its `text_config`."""
    ids = config.get("eos_token_id")
    if ids is None:
        ids = (config.get("text_config") or {}).get("eos_token_id")
    return [] if ids is None else [int(token) for token in np.ravel(ids)]
