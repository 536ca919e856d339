"""Finds a model's files in a folder, or downloads them from the hub."""

import functools
import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError
from tqdm import tqdm

from jaxrl.errors import UserError

# All that a model needs besides its weights.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)
INDEX_FILE = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def small_files(path: str) -> Path:
    """The folder with a model's config and tokenizer, without downloading its weights."""
    return locate(path, SMALL_FILES)


def locate(path: str, patterns: tuple[str, ...]) -> Path:
    """The model's local folder. Given a hub name, it downloads the files that match `patterns`."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        return folder
    if path.startswith(("/", ".", "~")) or path.count("/") > 1:
        raise UserError(f"The model {path!r} is not a folder.")
    try:
        return _download(path, patterns)
    except GatedRepoError as error:
        raise UserError(
            f"The model {path!r} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"The model {path!r} is neither a folder nor a model on the hub ({cause})") from error


@functools.cache
def _download(name: str, patterns: tuple[str, ...]) -> Path:
    return Path(snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_ProgressBar))


class _ProgressBar(tqdm):
    """Shows only on a terminal, and only for a download that takes a while."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        kwargs.pop("name", None)
        super().__init__(*args, **kwargs | {"delay": 2, "disable": None, "leave": False})
