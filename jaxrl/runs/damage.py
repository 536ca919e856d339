"""Finds a checkpoint's missing and truncated files from its indexes, without reading its arrays."""

import json
import re
from typing import Any

import tensorstore as ts
from etils import epath

# tensorstore's codes for a store that answered, but not with what was written. Others may pass, like a time-out.
_LOST = ("NOT_FOUND", "OUT_OF_RANGE", "DATA_LOSS")
_UNDECODABLE = re.compile(r"DATA_LOSS|ZSTD_\w+\(\) failed|Error decoding")


class Damaged(Exception):
    """A file is certainly missing or broken. Failing to reach it is another error."""


def read_json(checkpoint: epath.Path, name: str, key: str) -> Any:
    """Reads a file of the checkpoint that has to be a JSON object with `key`."""
    found = _files(checkpoint).read(name).result()
    try:
        content = json.loads(found.value)
        content[key]
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{name} is {'broken' if found.state == 'value' else 'missing'}") from None
    return content


def check_items(checkpoint: epath.Path) -> None:
    """Raises `Damaged` unless every item that the checkpoint lists is whole."""
    for item, handler in read_json(checkpoint, "_CHECKPOINT_METADATA", "item_handlers")["item_handlers"].items():
        if item == "metrics":
            read_json(checkpoint, "metrics/metrics", "score")
        elif "PyTree" in handler:
            read_json(checkpoint, f"{item}/_METADATA", "tree_metadata")
            for host in _files(checkpoint / item / "array_metadatas").list().result():
                read_json(checkpoint, f"{item}/array_metadatas/{host.decode()}", "array_metadatas")
            try:
                _check_arrays(_files(checkpoint / item))
            except ValueError as error:
                if str(error).startswith(_LOST):
                    raise Damaged(f"a file in {item}/ is missing or broken") from error
                raise


def is_undecodable(error: Exception) -> bool:
    """Whether a read failed because the bytes of a chunk are not what was written."""
    return bool(_UNDECODABLE.search(f"{error} {error.__cause__}"))


def _check_arrays(files: ts.KvStore) -> None:
    """Reads the nodes of an item's OCDBT tree, which have checksums, and the last byte that each data file needs."""
    newest = ts.ocdbt.dump(files).result()["versions"][-1]
    nodes = [newest["root"]["location"]]
    lengths: dict[str, int] = {}
    while nodes:
        for entry in ts.ocdbt.dump(files, nodes.pop()).result()["entries"]:
            if "location" in entry:
                nodes.append(entry["location"])
            elif "indirect_value" in entry:
                file, offset, size = entry["indirect_value"].rsplit(":", 2)
                lengths[file] = max(lengths.get(file, 0), int(offset) + int(size))
    reads = [ts.ocdbt.dump(files, f"{file}:{length - 1}:1") for file, length in lengths.items()]
    for read in reads:
        read.result()


def _files(folder: epath.Path) -> ts.KvStore:
    return ts.KvStore.open(kvstore_spec(folder)).result()


def kvstore_spec(folder: epath.Path) -> str | dict[str, str]:
    """Names a local folder, or one in a bucket, as tensorstore wants it."""
    return f"{folder}/" if "://" in str(folder) else {"driver": "file", "path": f"{folder}/"}
