"""Finds a model's files in a folder or a bucket, or downloads them from the hub."""

import functools
import json
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import DryRunError, GatedRepoError
from tqdm import tqdm

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.bucket import BucketFolder, MissingFile
from jaxrl.models.checkpoints.bucket_cache import copy_files
from jaxrl.models.checkpoints.room import room_for

_TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "tiktoken.model",
    "tokenization_*.py",
)
# All that a model needs besides its weights.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    *_TOKENIZER_FILES,
    "*processor_config.json",  # of a multimodal model's images, video and sound
    "configuration_*.py",  # code that `auto_map` names, which is passed on to an export and never run
    "modeling_*.py",
)
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
WEIGHT_FILES = "*.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# The same weights again, for their makers' own code.
_OTHER_FORMATS = ["original/*", "metal/*", "consolidated*"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"Cannot read {path}: it is not a JSON object.")
    return content


def is_url(path: str) -> bool:
    return "://" in path


def small_files(path: str) -> Path:
    """The folder with a model's config and tokenizer, without downloading its weights.

    An adapter has its base model's, except for a tokenizer and a generation config of its own.
    """
    if not has_adapter(path):
        return locate(path, SMALL_FILES)
    contents = read_small_files(locate(base_of(path), SMALL_FILES))
    folder = locate(path, SMALL_FILES)
    own = read_small_files(folder)
    own.pop("config.json", None)
    if has_tokenizer(folder):
        contents = {name: content for name, content in contents.items() if not _matches(name, _TOKENIZER_FILES)}
    return copy_files(path.rstrip("/"), contents | own, {})


def read_small_files(folder: Path) -> dict[str, bytes]:
    files = [file for file in folder.iterdir() if file.is_file() and _matches(file.name, SMALL_FILES)]
    return {file.name: file.read_bytes() for file in files}


def has_tokenizer(folder: Path) -> bool:
    vocabularies = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")
    return any((folder / name).exists() for name in vocabularies)


def configs_of(path: str) -> Path:
    """A folder with whichever of `config.json` and `adapter_config.json` there are at `path`."""
    return locate(path, ("config.json", ADAPTER_CONFIG))


def has_adapter(path: str) -> bool:
    """Whether there is a PEFT adapter at `path`, alone or beside a model."""
    return (configs_of(path) / ADAPTER_CONFIG).exists()


def base_of(path: str) -> str:
    """Where the full weights are: at `path`, unless that has only an adapter.

    As in transformers, an adapter on the hub always goes on the model that it names.
    """
    if not has_adapter(path) or (not is_hub_name(path) and _holds_weights(open_folder(path, ()))):
        return path
    base = read_json(configs_of(path) / ADAPTER_CONFIG).get("base_model_name_or_path")
    named = f"base_model_name_or_path in {path}/{ADAPTER_CONFIG}"
    if not base or not isinstance(base, str):
        raise UserError(f"Set {named} to the model that the adapter was trained on.")
    try:
        is_adapted = has_adapter(base)
    except UserError as error:
        raise UserError(f"{error} It is the adapter's base model: correct {named}.") from error
    if is_adapted:
        raise UserError(f"{named} is {base!r}, which has an adapter too. Merge that one first.")
    return base


def open_folder(path: str, patterns: tuple[str, ...]) -> Path | BucketFolder:
    """The folder to read weights from. Those that match `patterns` are downloaded, if they are on the hub."""
    return BucketFolder(path) if is_url(path) else locate(path, patterns)


def _holds_weights(folder: Path | BucketFolder) -> bool:
    """Whether a folder with an adapter also has a whole model."""
    names = [file.name for file in folder.iterdir()] if isinstance(folder, Path) else folder.names(ADAPTER_CONFIG)
    return "config.json" in names and any(_matches(name, (SINGLE_FILE, INDEX_FILE, "pytorch_model*")) for name in names)


def is_hub_name(path: str) -> bool:
    return not is_url(path) and not Path(path).expanduser().is_dir()


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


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
    first, content = _read_config(bucket)  # first, so that a wrong folder is never listed
    contents = {first: content}
    for name in bucket.names(first):
        if name not in contents and _matches(name, (*SMALL_FILES, ADAPTER_CONFIG)):
            contents[name] = bucket.read(name)[0]
    return copy_files(bucket.url, contents, {})


def _read_config(bucket: BucketFolder) -> tuple[str, bytes]:
    """The name and the content of a model's config, or else of an adapter's."""
    try:
        return "config.json", bucket.read("config.json")[0]
    except MissingFile:
        with suppress(MissingFile):
            return ADAPTER_CONFIG, bucket.read(ADAPTER_CONFIG)[0]
        raise


@functools.cache
def _download(name: str, patterns: tuple[str, ...]) -> Path:
    way_out = (
        "Copy it to a bucket and give gs://BUCKET/FOLDER in place of its name, which needs no disk (docs/runs.md says "
        "how), or set HF_HUB_CACHE to a folder on a larger disk."
    )
    # The small files fit in the room that is kept spare, and asking for their sizes would use up the hub's rate limit.
    sizes = _sizes_to_download(name, patterns) if WEIGHT_FILES in patterns else {}
    with room_for(name, sizes, Path(constants.HF_HUB_CACHE).expanduser(), way_out):
        return Path(snapshot_download(name, **_selection(patterns)))


def _sizes_to_download(name: str, patterns: tuple[str, ...]) -> dict[Path, int]:
    """The bytes of each file that is not cached, by where it will be."""
    try:
        files = snapshot_download(name, **_selection(patterns), dry_run=True)
    except DryRunError:  # The hub is out of reach. The download then uses the cache, or says what is wrong.
        return {}
    return {Path(file.local_path): file.file_size or 0 for file in files if file.will_download}


def _selection(patterns: tuple[str, ...]) -> dict[str, Any]:
    return {"allow_patterns": list(patterns), "ignore_patterns": _OTHER_FORMATS, "tqdm_class": _ProgressBar}


class _ProgressBar(tqdm):
    """Shows only on a terminal, and only for a download that takes a while."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        kwargs.pop("name", None)
        super().__init__(*args, **kwargs | {"delay": 2, "disable": None, "leave": False})
