"""Finds the state that a reward keeps between calls, which must not be split over processes.

It follows the names in the user's own code from the reward function. Whatever it reaches that is neither code nor a
constant counts as state, so it errs towards finding some.
"""

import builtins
import dataclasses
import dis
import enum
import functools
import importlib.util
import inspect
import itertools
import logging
import numbers
import re
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType

from jaxrl.config.values import function_name

_CONSTANTS = (type(None), numbers.Number, str, bytes, range, re.Pattern, PurePath, enum.Enum, logging.Logger)
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)
_UNSET = object()
# These reach variables by a name that cannot be followed, or draw from a generator that the whole process shares.
_HIDDEN_STATE = ("setattr", "globals", "vars", "random")
_ATTRIBUTES_OF_PYTHONS_OWN = ("__", "_abc_", "_field_defaults")


@dataclass
class Inspection:
    state: list[str] = field(default_factory=list)  # the names of variables that calls may share
    modules: set[str] = field(default_factory=set)  # of the user's code that the reward reaches
    constants: set[str] = field(default_factory=set)  # the names of the variables that hold such a value now
    variables: list[Callable[[], object]] = field(default_factory=list)  # Each reads one that the reward reaches.


def inspect_reward(function: Callable[..., object] | None, arguments: Mapping[str, object]) -> Inspection:
    walk = _Walk(function)
    walk.visit(function, function_name(function) if function else "")
    for name, value in arguments.items():
        walk.visit(value, f"reward.args.{name}")
    walk.found.state += [where for name, where in walk.attributes if name in walk.assigned_attributes]
    walk.found.state = list(dict.fromkeys(walk.found.state))
    return walk.found


def names_assigned_in(files: Iterable[Path]) -> set[str]:
    """The globals that the files' functions assign to, and the attributes that anything in them does."""
    names = set()
    for file in files:
        with suppress(OSError, SyntaxError, ValueError):  # It may be no Python source.
            instructions = _instructions(compile(file.read_bytes(), file, "exec"))
            names |= {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_ATTR")}
    return names


def imported_user_files() -> set[Path]:
    """The files that this process has imported, other than libraries'."""
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    files = {Path(module["__file__"]) for module in modules if isinstance(module.get("__file__"), str)}
    return {file.resolve() for file in files if not _is_in_a_library(file)}


class _Walk:
    def __init__(self, reward: Callable[..., object] | None) -> None:
        while isinstance(reward, functools.partial):
            reward = reward.func
        self.found = Inspection()
        self.attributes: list[tuple[str, str]] = []  # of modules, classes and functions
        self.assigned_attributes: set[str] = set()
        self._seen: dict[int, object] = {}
        # A reward that is installed as a package is the user's code all the same.
        self._own_package = (getattr(reward, "__module__", None) or "").partition(".")[0]

    def visit(self, value: object, where: str) -> None:
        if isinstance(value, logging.Logger) and value.handlers:
            self.found.state.append(where)
        if isinstance(value, _CONSTANTS):
            self.found.constants.add(where.rpartition(".")[2])
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, ModuleType):
            if self._is_users(value.__name__):
                self._visit_attributes(value, value.__name__)
        elif self._is_defined_by_a_library(value):
            return
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_attributes(value, value.__module__)
            self.visit(value.__bases__, where)
        elif (parts := _parts(value)) is not None:
            for part in parts:
                self.visit(part, where)
        else:
            self.found.state.append(where)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        self.visit(function.__defaults__, function.__name__)
        self.visit(tuple((function.__kwdefaults__ or {}).values()), function.__name__)
        self._visit_attributes(function, function.__module__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._visit_variable(functools.partial(getattr, cell, "cell_contents"), name)
            except ValueError:  # It has no value yet.
                self.found.state.append(name)
        if self._is_users(function.__globals__.get("__name__")):  # and not a library's wrapper around the user's
            for instruction, following in itertools.pairwise(_instructions(code)):
                self._visit_instruction(instruction, function)
                if (instruction.opname, following.opname) == ("LOAD_GLOBAL", "STORE_ATTR"):  # perhaps a new one
                    self.found.state.append(f"{instruction.argval}.{following.argval}")

    def _visit_instruction(self, instruction: dis.Instruction, function: FunctionType) -> None:
        name = instruction.argval
        match instruction.opname:
            case "LOAD_GLOBAL" | "LOAD_ATTR" | "LOAD_METHOD" if name in _HIDDEN_STATE:
                self.found.state.append(name)
            case "LOAD_GLOBAL" if name in function.__globals__ or not hasattr(builtins, name):
                self._visit_variable(functools.partial(function.__globals__.get, name, _UNSET), name)
            case "STORE_GLOBAL":
                self.found.state.append(name)
            case "STORE_DEREF" if name in function.__code__.co_freevars:
                self.found.state.append(name)
            case "STORE_ATTR":
                self.assigned_attributes.add(name)
            case "IMPORT_NAME" if not name or self._is_users(name.partition(".")[0]):
                self.found.state.append(name)  # What a call will import cannot be looked into now.

    def _visit_variable(self, read: Callable[[], object], where: str) -> None:
        value = read()
        self.found.variables.append(read)
        if value is None or value is _UNSET:  # Something is going to set it.
            self.found.state.append(where)
        else:
            self.visit(value, where)

    def _visit_attributes(self, owner: ModuleType | type | FunctionType, module: str) -> None:
        if self._is_users(module):
            self.found.modules.add(module)
        for name, value in list(vars(owner).items()):
            is_generated = name in ("__init__", "__repr__") and dataclasses.is_dataclass(owner)
            if not name.startswith(_ATTRIBUTES_OF_PYTHONS_OWN) or (
                isinstance(value, FunctionType) and not is_generated
            ):
                where = f"{owner.__name__}.{name}"
                self.attributes.append((name, where))
                self.found.variables.append(functools.partial(vars(owner).get, name))
                self.visit(value, where)

    def _is_defined_by_a_library(self, value: object) -> bool:
        """Whether this is a library's function or class, such as `numpy.mean`, and not something that one has made."""
        module = getattr(value, "__module__", None)
        if not isinstance(module, str) or self._is_users(module):
            return False
        name = getattr(value, "__name__", None)
        return isinstance(name, str) and getattr(sys.modules.get(module), name, None) is value

    def _is_users(self, module: str | None) -> bool:
        if not module or module == "__main__":
            return True
        if module.partition(".")[0] in sys.stdlib_module_names | {"jaxrl"}:
            return False
        if module.partition(".")[0] == self._own_package:
            return True
        file = _file_of(module)
        return file is not None and not _is_in_a_library(file)


def _is_in_a_library(file: Path) -> bool:
    return any(str(file).startswith(f"{folder}/") for folder in _LIBRARY_FOLDERS)


def _parts(value: object) -> tuple[object, ...] | None:
    """What an object holds, if it cannot change. Otherwise None."""
    match value:
        case tuple() | frozenset():
            return tuple(value)
        case functools.partial():
            return (value.func, *value.args, *value.keywords.values())
        case MethodType():
            return (value.__self__, value.__func__)
        case BuiltinFunctionType():
            return (value.__self__,)
        case staticmethod() | classmethod():
            return (value.__func__,)
        case property():
            return (value.fget, value.fset)
    return () if inspect.isdatadescriptor(value) else None


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Includes those of the functions and comprehensions inside."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _file_of(module: str) -> Path | None:
    """Where a module is or would be imported from. For a package with no `__init__.py`, its folder."""
    if module in sys.modules:
        spec = getattr(sys.modules[module], "__spec__", None)
    else:
        spec = importlib.util.find_spec(module.partition(".")[0])
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return next((Path(place) for place in places if place), None)
