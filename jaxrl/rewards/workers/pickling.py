"""Pickles the user's functions and rows for a worker."""

import io
import marshal
import pickle
import sys
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from types import CodeType

import cloudpickle

from jaxrl.user_code import describe_error

_registry_lock = threading.Lock()  # cloudpickle has one list of modules to send by value


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):  # cloudpickle would drop the name of its file, which errors should give
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickle_for_worker(value: object, by_value: Iterable[str] = ()) -> bytes:
    """Raises PicklingError, whatever the cause.

    A function of the modules `by_value` goes with its variables as they are now, and not as a name to import.
    """
    with _registry_lock, ExitStack() as registrations:
        for name in {name for name in by_value if name in sys.modules} - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            registrations.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        buffer = io.BytesIO()
        try:
            _Pickler(buffer).dump(value)
        except Exception as error:
            raise pickle.PicklingError(describe_error(error, None)) from None
        return buffer.getvalue()
