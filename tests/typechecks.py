"""Checks annotations at run time, array shapes included. `conftest.py` installs it before jaxrl is imported."""

import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from typing import Annotated, get_args, get_origin

import jax
import jaxtyping
import numpy as np
from beartype import BeartypeConf, beartype
from beartype.door import is_bearable
from beartype.vale import Is

PACKAGES = ("jaxrl.losses", "jaxrl.kernels", "jaxrl.models", "jaxrl.learner")
CONF = BeartypeConf(is_pep484_tower=True)  # an int will do for a float


def install():
    # JAX takes a NumPy array wherever it takes one of its own, so only shapes and element types are held to account.
    jaxtyping.Array = jax.Array | np.ndarray | np.generic
    jaxtyping.install_import_hook(PACKAGES, f"{__name__}.check")
    sys.meta_path.insert(0, _UncheckedTriton)


class _UncheckedTriton:
    """Triton compiles a kernel from its function's source and globals, which a checking wrapper would hide."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, path, target) if name.startswith("jaxrl.kernels.gpu.") else None


def check(function):
    """beartype, extended to the array fields of arguments and results that are named tuples, such as `Batch`."""
    function.__annotations__ = {name: _with_field_checks(hint) for name, hint in function.__annotations__.items()}
    return beartype(function, conf=CONF)


def _with_field_checks(hint):
    kind = get_origin(hint) or hint
    if kind in (list, tuple, Sequence) and get_args(hint):
        return kind[tuple(map(_with_field_checks, get_args(hint)))]
    if not (hasattr(kind, "_fields") and kind.__module__.startswith(PACKAGES)):
        return hint

    def has_consistent_fields(value):
        # Axis names are local to the tuple: one function may take both a stack of micro-batches and a single one.
        with jaxtyping.jaxtyped("context"):
            return isinstance(value, kind) and _fields_match(value)

    # beartype caches hints by their text, so each tuple's check needs a name of its own.
    has_consistent_fields.__name__ = has_consistent_fields.__qualname__ = f"is_{kind.__module__}.{kind.__name__}"
    return Annotated[tuple, Is[has_consistent_fields]]


def _fields_match(value):
    for name, hint in type(value).__annotations__.items():
        field = getattr(value, name)
        if "jaxtyping" in repr(hint) and not is_bearable(field, hint, conf=CONF):
            return False
        if type(field).__module__.startswith(PACKAGES) and not _fields_match(field):
            return False
    return True
