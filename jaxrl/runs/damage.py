"""Finds a checkpoint's missing and truncated files from its indexes, without reading its arrays."""

import json
from typing import Any

import tensorstore as ts
from etils import epath

# tensorstore's codes for a store that answered, but not with what was written. Any other may pass, like a time-out.
_LOST = ("NOT_FOUND", "OUT_OF_RANGE", "DATA_LOSS")


class Damaged(Exception):
    """A file is certainly missing or broken. Failing to reach it is another error."""


def read_json(checkpoint: epath.Path, name: str, key: str) -> dict[str, Any]:
    """A JSON object that has to hold `key`."""
    found = _files(checkpoint).read(name).result()
    try:
        content = json.loads(found.value)
        content[key]
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{name} is {'broken' if found.state == 'value' else 'missing'}") from None
    return content


def check_items(checkpoint: epath.Path) -> None:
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


def _check_arrays(files: ts.KvStore) -> None:
    """An item is an OCDBT tree, whose nodes have checksums. Reads those, and the last byte that each data file owes."""
    root = ts.ocdbt.dump(files).result()["versions"][-1]
    nodes, ends = [root["root"]["location"]], dict[str, int]()
    while nodes:
        for entry in ts.ocdbt.dump(files, nodes.pop()).result()["entries"]:
            if "location" in entry:
                nodes.append(entry["location"])
            elif "indirect_value" in entry:
                file, offset, length = entry["indirect_value"].rsplit(":", 2)
                ends[file] = max(ends.get(file, 0), int(offset) + int(length))
    for read in [ts.ocdbt.dump(files, f"{file}:{end - 1}:1") for file, end in ends.items()]:
        read.result()


def _files(folder: epath.Path) -> ts.KvStore:
    return ts.KvStore.open(f"{folder}/" if "://" in str(folder) else {"driver": "file", "path": f"{folder}/"}).result()
