"""Lists a model's safetensors files, and says how to convert one that has only PyTorch's pickles."""

import json
import os
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import list_repo_files

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.bucket import BucketFolder, MissingFile
from jaxrl.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX_FILE, SINGLE_FILE, is_hub_name
from jaxrl.models.checkpoints.tensors import Header, read_header

# For a model and for an adapter: the file that is read, PyTorch's in its place, a file beside it, and its loader.
_PICKLES = {
    SINGLE_FILE: ("pytorch_model*.bin", "config.json", "transformers.AutoModelForCausalLM"),
    ADAPTER_WEIGHTS: ("adapter_model.bin", ADAPTER_CONFIG, "peft.AutoPeftModelForCausalLM"),
}


def read_index(folder: Path | BucketFolder) -> bytes | None:
    try:
        if isinstance(folder, BucketFolder):
            return folder.read(INDEX_FILE)[0]
        return (folder / INDEX_FILE).read_bytes()
    except (MissingFile, FileNotFoundError):
        return None


def weight_files(folder: Path | BucketFolder, path: str) -> list[str]:
    """The files with the weights of the model at `path`, which has been opened as `folder`."""
    try:
        index = read_index(folder)
        return [SINGLE_FILE] if index is None else sorted(set(json.loads(index)["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"Cannot read the weight_map of {path}/{INDEX_FILE}: {error}") from error


def open_weights(folder: Path | BucketFolder, path: str, name: str) -> Header:
    """`read_header`, with a better message where the weights are there in another format."""
    try:
        return read_header(folder, name)
    except UserError as error:
        if name not in _PICKLES:
            raise
        pattern, beside, loader = _PICKLES[name]
        names = _listing(folder, path, beside)
        if name in names:
            raise
        if pickles := [found for found in names if fnmatch(found, pattern)]:
            raise UserError(
                f"{path} has its weights only in PyTorch's format ({pickles[0]}), and jaxrl reads safetensors. "
                f"Convert them where torch is installed: load the folder with {loader}.from_pretrained, call "
                "save_pretrained on the result with a new folder, and copy the tokenizer's files there."
            ) from error
        if name == SINGLE_FILE and (shards := [found for found in names if fnmatch(found, "model*.safetensors")]):
            raise UserError(f"{path} has {shards[0]}, but no {INDEX_FILE} to list such files.") from error
        raise


def _listing(folder: Path | BucketFolder, path: str, known: str) -> list[str]:
    """The files at `path`, of which `known` is one. It only improves a message, so a failure gives none."""
    try:
        if isinstance(folder, BucketFolder):
            return folder.names(known)
        return list_repo_files(path) if is_hub_name(path) else sorted(os.listdir(folder))
    except Exception:
        return []
