"""Loading a function named as `file.py:function`."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.errors import UserError


def load_function(spec: str) -> Callable[..., Any]:
    """Runs each file once. As with a script, the file can import its neighbours."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UserError(f"`{spec}` must have the form file.py:function.")
    path = file_of(spec)
    if not path.is_file():
        raise UserError(f"Cannot load {spec}: there is no file {path}.")
    function = getattr(_import_file(path), name, None)
    if not callable(function):
        raise UserError(f"{file} has no function `{name}`.")
    return function


def file_of(spec: str) -> Path:
    return Path(spec.rpartition(":")[0]).expanduser().resolve()


def describe_error(error: BaseException, file: str | Path) -> str:
    """An exception in one line, with the last line of the user's file that it passed."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f"{type(error).__name__}: {error}" + (f" ({Path(file).name}, line {lines[-1]})" if lines else "")


def _import_file(path: Path) -> ModuleType:
    # A name of its own, so that a file called math.py replaces nothing.
    name = f"jaxrl_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise UserError(f"Cannot load {path}: {describe_error(error, path)}") from None
    return module
