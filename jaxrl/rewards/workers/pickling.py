"""Pickles the user's functions and rows for a worker."""

import io
import marshal
import pickle
import sys
from collections.abc import Iterable
from types import CodeType

import cloudpickle

from jaxrl.user_code import describe_error


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):  # cloudpickle would drop the name of its file, which errors should give
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickle_for_worker(value: object, by_value: Iterable[str] = ()) -> bytes:
    """Raises PicklingError, whatever the cause.

    A function of the modules `by_value` goes with its variables as they are now, and not as a name to import.
    """
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in by_value if name in sys.modules and name not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(value)
        return buffer.getvalue()
    except Exception as error:
        raise pickle.PicklingError(describe_error(error, None)) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
