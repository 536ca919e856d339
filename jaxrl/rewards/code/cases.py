"""The three kinds of test: what the sandbox is asked for each, and what passes."""

import ast
import functools
import json
import math
import re
import secrets
from dataclasses import dataclass, field

_TOLERANCE = 1e-6
_DECIMAL = re.compile(r"[-+]?\d*\.\d+(?:[eE][-+]?\d+)?")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Program:
    """The solution is a script, from standard input to standard output."""

    input: str
    output: str

    def request(self) -> dict[str, object]:
        return {"kind": "program", "input": self.input}

    def accepts(self, output: str) -> bool:
        """Spacing and blank lines do not count. A decimal in the expected output may be off by a millionth."""
        return _matches(_words(output), _words(self.output), from_text=True)


@dataclass(frozen=True)
class Call:
    """The solution defines a function, or a method of a class `Solution`."""

    function: str
    arguments: list[object]
    results: list[object]  # any of which passes

    def request(self) -> dict[str, object]:
        return {"kind": "call", "function": self.function, "arguments": self.arguments}

    def accepts(self, output: str) -> bool:
        try:
            result = json.loads(output)
        except (ValueError, RecursionError):
            return False
        return any(_matches(result, expected, from_text=False) for expected in self.results)


@dataclass(frozen=True)
class Asserts:
    """Python that runs after the solution, among its names, and raises if it is wrong."""

    source: str
    suites: tuple[str, ...]  # test functions and classes that the source defines, and leaves for a test runner
    proof: str = field(default_factory=secrets.token_hex)  # that the source ran to its end

    def request(self) -> dict[str, object]:
        return {"kind": "asserts", **vars(self)}

    def accepts(self, output: str) -> bool:
        return output == self.proof


Case = Program | Call | Asserts


def make_asserts(source: str, entry_point: str) -> Asserts:
    """Raises ValueError for a test that is not Python, or that any solution would pass."""
    return Asserts(*_prepare(source, entry_point))


@functools.lru_cache(maxsize=256)  # A group's responses come together.
def _prepare(source: str, entry_point: str) -> tuple[str, tuple[str, ...]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"a test is not Python ({error}): {source!r:.80}") from None
    if any(map(_starts_a_test_runner, ast.walk(tree))):
        tree = _WithoutTestRunner().visit(tree)
        source = ast.unparse(tree)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    suites = [node for node in tree.body if isinstance(node, ast.ClassDef) and _has_test_methods(node)]
    uncalled = {node.name: node for node in tree.body if isinstance(node, _FUNCTIONS) and node.name not in used}
    functions = [node for name, node in uncalled.items() if name.startswith("test")]
    for function in functions:
        if len(function.args.args) > len(function.args.defaults) or isinstance(function, ast.AsyncFunctionDef):
            raise ValueError(f"the test `{function.name}` is async or takes arguments, which only pytest could run")
    run: list[ast.AST] = [node for node in tree.body if not isinstance(node, (*_FUNCTIONS, ast.ClassDef))]
    if "check" in uncalled:  # as in HumanEval
        if not entry_point:
            raise ValueError("a test defines `check` and never calls it, and there is no column `entry_point`")
        source += f"\ncheck({entry_point})\n"
        run.append(uncalled["check"])
    if not _can_fail([*run, *suites, *functions], tree):
        raise ValueError(f"a test asserts nothing: {source!r:.80}")
    return source, (*(node.name for node in suites), *(node.name for node in functions))


def _has_test_methods(definition: ast.ClassDef) -> bool:
    is_named_so = "Test" in definition.name or any("Test" in ast.unparse(base) for base in definition.bases)
    return is_named_so and any(
        isinstance(node, _FUNCTIONS) and node.name.startswith("test") for node in definition.body
    )


def _can_fail(run: list[ast.AST], tree: ast.Module) -> bool:
    """Whether the code that is run, or a definition that it names, asserts anything."""
    definitions = {node.name: node for node in tree.body if isinstance(node, (*_FUNCTIONS, ast.ClassDef))}
    while run:
        for node in ast.walk(run.pop()):
            name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
            if isinstance(node, ast.Assert | ast.Raise) or name.startswith("assert") or name == "raises":
                return True
            if name in definitions:
                run.append(definitions.pop(name))
    return False


def _starts_a_test_runner(node: ast.AST) -> bool:
    is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "main"
    return is_call and ast.unparse(node).startswith(("unittest.main(", "pytest.main("))


class _WithoutTestRunner(ast.NodeTransformer):
    """`unittest.main()` would exit before the proof is written. The sandbox runs the suites itself."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return ast.Pass() if any(map(_starts_a_test_runner, ast.walk(node))) else node


def _words(text: str) -> list[list[str]]:
    return [words for line in text.splitlines() if (words := line.split())]


def _matches(found: object, expected: object, *, from_text: bool) -> bool:
    if found == expected:
        return True
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return all(_matches(one, other, from_text=from_text) for one, other in zip(found, expected, strict=True))
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        return all(_matches(found[key], expected[key], from_text=from_text) for key in found)
    if from_text and isinstance(found, str) and isinstance(expected, str) and _DECIMAL.fullmatch(expected):
        return _is_close(found, expected)
    return isinstance(expected, float) and isinstance(found, int | float) and _is_close(found, expected)


def _is_close(found: str | float, expected: str | float) -> bool:
    try:
        return math.isclose(float(found), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    except (ValueError, OverflowError):
        return False
