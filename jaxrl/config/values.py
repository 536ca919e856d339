"""Settings that name something, and may hold the thing itself in Python: functions and data sources."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Protocol, TypeGuard, runtime_checkable

_MAX_ITEMS = 100  # in a list or dict that is described item by item
_MAX_OBJECT_CHARS = 200
_SOURCE_KEYS = ("source", "train", "eval")  # in an entry of `tasks` or `eval.sets`
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


@runtime_checkable
class Table(Protocol):
    """A `datasets.Dataset`, known by its methods because importing `datasets` takes seconds."""

    @property
    def features(self) -> object: ...
    @property
    def format(self) -> Mapping[str, object]: ...
    def with_format(self, type: None) -> "Table": ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Mapping[str, object]]: ...


# The name of a built-in function, `file.py:function`, or a callable.
FunctionSpec = str | Callable[..., object]
RowsInMemory = Sequence[Mapping[str, object]] | Table
# The name of a file, a data set or the built-in task; the rows themselves; or a function that makes them.
DataSource = FunctionSpec | RowsInMemory


def is_generator(source: DataSource) -> TypeGuard[FunctionSpec]:
    return bool(re.search(r"\.py:\w+$", source)) if isinstance(source, str) else callable(source)


def is_rows_in_memory(value: object) -> TypeGuard[RowsInMemory]:
    """Whether this is a `Dataset` or a list of dicts. Only a list's first row is looked at; loading checks the rest."""
    if isinstance(value, list | tuple):
        return not value or isinstance(value[0], Mapping)
    return isinstance(value, Table)


def is_user_function(spec: FunctionSpec) -> bool:
    """Whether the setting holds a callable or `file.py:function`, and not the name of a built-in function."""
    return not isinstance(spec, str) or ".py" in spec


def function_name(spec: FunctionSpec) -> str:
    """The function's name for messages and logs. It omits a partial's arguments, which may be large or secret."""
    if isinstance(spec, str):
        return spec
    if isinstance(spec, functools.partial):
        return f"partial({function_name(spec.func)})"
    return getattr(spec, "__qualname__", type(spec).__qualname__)


def has_memory_address(text: str) -> bool:
    """Whether an object's text is like `<Judge object at 0x7f3a>`, which differs in every process."""
    return bool(_MEMORY_ADDRESS.search(text))


def describe_setting(key: str, value: object) -> object:
    """A setting's value as short JSON data that is the same in every process, for `config.json` and the logs.

    Text, numbers and small containers stand for themselves. A callable is given by its name, and rows by their count.
    """
    if key in ("data.train", "data.eval"):
        return _describe_source(value)
    if key in ("eval.sets", "tasks") and isinstance(value, Mapping):
        return {name: _describe_entry(entry) for name, entry in value.items()}
    return _describe(value)


def _describe_entry(entry: object) -> object:
    if isinstance(entry, Mapping):
        return {
            key: _describe_source(value) if key in _SOURCE_KEYS else _describe(value) for key, value in entry.items()
        }
    return _describe_source(entry)


def _describe_source(source: object) -> object:
    return _describe_rows(source) if is_rows_in_memory(source) else _describe(source)


def _describe_rows(rows: Sized) -> str:
    return "<1 row in memory>" if len(rows) == 1 else f"<{len(rows):,} rows in memory>"


def _describe(value: object) -> object:
    if value is None or isinstance(value, str | int | float):
        return json.loads(json.dumps(value))  # A subclass, such as NumPy's float64, becomes the plain type.
    if isinstance(value, Table):
        return _describe_rows(value)
    if callable(value):
        return f"<function {function_name(value)}>"
    if isinstance(value, Mapping):
        return _shorten({_describe_key(key): _describe(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return _shorten([_describe(item) for item in value])
    if isinstance(value, set | frozenset):
        return _shorten(sorted(map(_describe, value), key=json.dumps))
    text = str(value)
    is_short = len(text) <= _MAX_OBJECT_CHARS and "\n" not in text
    if isinstance(value, os.PathLike) or (is_short and not has_memory_address(text)):
        return text
    return f"<{type(value).__qualname__}>"


def _describe_key(key: object) -> str:
    described = _describe(key)
    return described if isinstance(described, str) else json.dumps(described)


def _shorten(items: Sized) -> object:
    if len(items) <= _MAX_ITEMS:
        return items
    digest = hashlib.sha256(json.dumps(items).encode()).hexdigest()[:12]
    return f"<{len(items):,} items, sha256 {digest}>"
