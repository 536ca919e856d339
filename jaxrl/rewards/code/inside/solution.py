"""Runs the response's code for one test, in the process that has been confined for it."""

import ast
import json
import os
import sys
import types
from typing import Any

_CHECK = "_jaxrl_checked"
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset)


def run_solution(code: "list[str]", test: "dict[str, Any]", result_file: int) -> None:
    """Writes to `result_file` only after the test has run to its end, so that an exit on the way leaves it empty."""
    if test["kind"] == "program":
        _load(code, "__main__", {})
        return
    import typing

    # Starter code often uses `List` with no import.
    names = _load(code, "solution", {name: getattr(typing, name) for name in typing.__all__})
    result = _run_asserts(names, test) if test["kind"] == "asserts" else _call(names, test)
    with open(result_file, "w") as file:
        file.write(result)
    os._exit(0)  # A thread that it left running changes nothing.


def _load(code: "list[str]", name: str, given: "dict[str, Any]") -> "dict[str, Any]":
    module = types.ModuleType(name)
    sys.modules[name] = module
    vars(module).update(given)
    for source in code:
        exec(compile(source, "solution.py", "exec"), vars(module))
    return vars(module)


def _call(names: "dict[str, Any]", test: "dict[str, Any]") -> str:
    name = test["function"]
    function = getattr(names["Solution"](), name) if hasattr(names.get("Solution"), name) else names[name]
    return json.dumps(function(*test["arguments"]), default=lambda value: value.tolist())


def _run_asserts(names: "dict[str, Any]", test: "dict[str, Any]") -> str:
    tree = ast.fix_missing_locations(_CheckResults().visit(ast.parse(test["source"])))
    names.update({_CHECK: _refuse_always_equal, "__name__": "__main__"})
    exec(compile(tree, "test.py", "exec"), names)
    for name in test["suites"]:
        _run_suite(names[name])
    return test["proof"]


def _run_suite(suite: Any) -> None:
    """Runs a test function or a test class, as pytest would."""
    if not isinstance(suite, type):
        suite()
    elif hasattr(suite, "assertEqual"):
        import unittest

        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(suite).run(result)
        # A skip that the test does not declare is the solution's way out of it.
        declared = sum(hasattr(method, "__unittest_skip__") for method in vars(suite).values())
        assert result.wasSuccessful() and len(result.skipped) <= declared
    else:
        for name in [name for name in dir(suite) if name.startswith("test")]:
            instance = suite()
            if hasattr(instance, "setup_method"):
                setup = instance.setup_method
                setup(*[getattr(instance, name)][: setup.__code__.co_argcount - 1])
            getattr(instance, name)()


class _CheckResults(ast.NodeTransformer):
    """Passes the result of each call in a test through `_refuse_always_equal`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(ast.Call(ast.Name(_CHECK, ast.Load()), [node], []), node)


def _refuse_always_equal(result: object) -> object:
    """An object that says it equals anything would pass every `assert f(x) == y`."""
    pending = [result]
    seen = set()
    while pending:
        value = pending.pop()
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, _CONTAINERS):
            pending += value
        if type(value) not in (dict, *_CONTAINERS) and _equals_anything(value):
            raise AssertionError("the result claims to equal anything")
    return result


def _equals_anything(value: object) -> bool:
    try:
        verdict = value == object()
        return isinstance(verdict, int) and bool(verdict)
    except Exception:  # Many an honest `__eq__` reads an attribute of the other.
        return False
