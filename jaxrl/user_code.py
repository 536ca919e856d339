"""Loads the user's reward, episode or objective, and says where in their code an error arose."""

import functools
import hashlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.config.values import FunctionSpec
from jaxrl.errors import UserError

_sources: dict[Path, bytes] = {}  # of the files that have been run


def load_function(spec: FunctionSpec, source: bytes | None = None) -> Callable[..., Any]:
    """The function that `file.py:function` names, or `spec` itself if it is a callable.

    Each file runs once. As with a script, it can import its neighbours. `source` stands in for what the file holds now.
    """
    if not isinstance(spec, str):
        return spec
    file, _, name = spec.rpartition(":")
    module = _import_file(_named_file(spec), read_source(spec) if source is None else source)
    function = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{file} has no function `{name}`.")
    return function


def read_source(spec: str) -> bytes:
    """What the file of `file.py:function` holds."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"`{spec}` must have the form file.py:function.")
    path = _named_file(spec)
    if not path.is_file():
        raise UserError(f"Cannot load {spec}: there is no file {path}.")
    return path.read_bytes()


def forget_edited_files() -> None:
    """Has `load_function` run a file again if it has changed. A notebook's next run then uses the new code."""
    for path, source in list(_sources.items()):
        if not path.is_file() or path.read_bytes() != source:
            del _sources[path]


def file_of(spec: FunctionSpec) -> Path | None:
    """The file that defines the function. None for a callable that is not written in Python."""
    if isinstance(spec, str):
        return _named_file(spec)
    function = inspect.unwrap(spec)  # past decorators
    if isinstance(function, functools.partial):
        return file_of(function.func)
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    code = getattr(function, "__code__", None)
    return Path(code.co_filename) if code else None


def describe_error(error: BaseException, origin: FunctionSpec | Path | None) -> str:
    """An exception in one line, with the last line of the user's file that it passed through.

    `origin` is the user's function, as a setting holds it, or the Path of their file.
    """
    summary = f"{type(error).__name__}: {error}"
    file = origin if origin is None or isinstance(origin, Path) else file_of(origin)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == file]
    return f"{summary} ({file.name}, line {lines[-1]})" if file and lines else summary


def _named_file(spec: str) -> Path:
    return Path(spec.rpartition(":")[0]).expanduser().resolve()


def _import_file(path: Path, source: bytes) -> ModuleType:
    # The module gets a name of its own, so that a file called math.py replaces nothing.
    name = f"jaxrl_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if path in _sources:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # Not the loader, whose cached bytecode misses an edit of the same size within a second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UserError(f"Cannot load {path}: {describe_error(error, path)}") from None
    _sources[path] = source
    return module
