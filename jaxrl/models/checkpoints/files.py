"""Finds a model's files in a folder or a bucket, or downloads them from the hub."""

import functools
import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import DryRunError, GatedRepoError
from tqdm import tqdm

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.bucket import BucketFolder
from jaxrl.models.checkpoints.bucket_cache import copy_files
from jaxrl.models.checkpoints.room import room_for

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
WEIGHT_FILES = "*.safetensors"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def is_url(path: str) -> bool:
    return "://" in path


def small_files(path: str) -> Path:
    """The folder with a model's config and tokenizer, without downloading its weights."""
    return locate(path, SMALL_FILES)


def locate(path: str, patterns: tuple[str, ...]) -> Path:
    """The model's local folder. Given a hub name, it downloads the files that match `patterns`.

    Given a bucket, it copies the small files. The weights stay there.
    """
    if is_url(path):
        return _copy_small_files(path)
    folder = Path(path).expanduser()
    if folder.is_dir():
        return folder
    if path.startswith(("/", ".", "~")) or path.count("/") > 1:
        raise UserError(f"The model {path!r} is not a folder.")
    try:
        return _download(path, patterns)
    except UserError:
        raise
    except GatedRepoError as error:
        raise UserError(
            f"The model {path!r} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"The model {path!r} is neither a folder nor a model on the hub ({cause})") from error


@functools.cache
def _copy_small_files(url: str) -> Path:
    bucket = BucketFolder(url)
    contents = {"config.json": bucket.read("config.json")[0]}  # first, so that a wrong folder is never listed
    for name in bucket.names("config.json"):
        if name not in contents and any(fnmatch(name, pattern) for pattern in SMALL_FILES):
            contents[name] = bucket.read(name)[0]
    return copy_files(bucket.url, contents, {})


@functools.cache
def _download(name: str, patterns: tuple[str, ...]) -> Path:
    way_out = (
        "Copy it to a bucket and give gs://BUCKET/FOLDER in place of its name, which needs no disk (docs/runs.md says "
        "how), or set HF_HUB_CACHE to a folder on a larger disk."
    )
    # The small files fit in the room that is kept spare, and asking for their sizes would use up the hub's rate limit.
    sizes = _sizes_to_download(name, patterns) if WEIGHT_FILES in patterns else {}
    with room_for(name, sizes, Path(constants.HF_HUB_CACHE).expanduser(), way_out):
        return Path(snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_ProgressBar))


def _sizes_to_download(name: str, patterns: tuple[str, ...]) -> dict[Path, int]:
    """The bytes of each file that is not cached, by where it will be."""
    try:
        files = snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_ProgressBar, dry_run=True)
    except DryRunError:  # The hub is out of reach. The download then uses the cache, or says what is wrong.
        return {}
    return {Path(file.local_path): file.file_size or 0 for file in files if file.will_download}


class _ProgressBar(tqdm):
    """Shows only on a terminal, and only for a download that takes a while."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        kwargs.pop("name", None)
        super().__init__(*args, **kwargs | {"delay": 2, "disable": None, "leave": False})
