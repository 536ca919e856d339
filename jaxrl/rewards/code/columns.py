"""Finds a row's tests, in the forms that public data sets give them."""

import ast
import contextlib
import json
import math
from collections.abc import Iterator, Sequence

from jaxrl.data.cells import MISSING, as_plain
from jaxrl.data.columns import lookup
from jaxrl.data.types import Row
from jaxrl.errors import UserError
from jaxrl.rewards.code.cases import Call, Case, Program, make_asserts

# In order of preference. The columns of one entry are used together.
_TEST_COLUMNS = (
    ("tests",),
    ("test",),  # HumanEval. It comes first because MBPP+ has its longer tests here.
    ("test_list",),  # MBPP
    ("test_cases",),
    ("input_output",),  # APPS, TACO
    ("public_tests", "private_tests", "generated_tests"),  # CodeContests
    ("public_test_cases", "private_test_cases"),  # LiveCodeBench
    ("verification_info.test_cases",),  # Open-R1
    ("reward_model.ground_truth",),  # verl
)
_SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP
_FUNCTION_COLUMNS = ("fn_name", "metadata.func_name")


def read_cases(row: Row, column: str) -> list[Case]:
    """The tests in `column`, or if that is empty, in the first known columns that have any. Raises UserError."""
    function = _text(row, _FUNCTION_COLUMNS)
    choices = [(column,)] if column else _TEST_COLUMNS
    for columns in choices:
        cases: list[Case] = []
        for name in columns:
            try:
                cases += _cases_in(_cell(row, name), row, function)
            except (ValueError, RecursionError) as error:
                raise UserError(f"in `{name}`, {error}.") from None
        if cases:
            return cases
    wanted = ", ".join(f"`{columns[0]}`" for columns in choices)
    raise UserError(f"no tests in {wanted}. The columns are: {', '.join(row):.300}. Name another with code's `column`.")


def read_preamble(row: Row) -> str:
    """A prompt that is itself the start of the solution, as HumanEval's is, with imports and helpers."""
    prompt = lookup(row, "prompt")
    if isinstance(prompt, str) and _text(row, ["entry_point"]):
        with contextlib.suppress(SyntaxError, ValueError):
            if any(isinstance(node, ast.FunctionDef) for node in ast.parse(prompt).body):
                return prompt
    return ""


def _cases_in(cell: object, row: Row, function: str) -> Iterator[Case]:
    if isinstance(cell, dict):
        function = cell.get("fn_name") or function
    match cell:
        case None:
            pass
        case str() if not cell.strip():
            pass
        case str():
            setup = [line for column in _SETUP_COLUMNS for line in _lines(_cell(row, column))]
            yield make_asserts("\n".join([*setup, cell]), _text(row, ["entry_point"]))
        case list():
            for item in cell:
                yield from _cases_in(item, row, function)
        case {"inputs": list(inputs), "outputs": list(outputs)} | {"input": list(inputs), "output": list(outputs)}:
            if len(inputs) != len(outputs):
                raise ValueError(f"there are {len(inputs)} inputs and {len(outputs)} outputs")
            for given, expected in zip(inputs, outputs, strict=True):
                yield _pair(given, expected, function)
        case {"input": given, "output": expected} | {"stdin": given, "stdout": expected}:
            yield _pair(given, expected, function)
        case _:
            raise ValueError(f"tests must be Python, or inputs and outputs; got {cell!r:.80}")


def _pair(given: object, expected: object, function: str) -> Case:
    if not function:
        return Program(_stream(given), _stream(expected))
    if isinstance(given, str) and isinstance(expected, str):  # a line of JSON for each argument
        try:
            return Call(function, [json.loads(line) for line in given.split("\n") if line], [json.loads(expected)])
        except ValueError:
            raise ValueError(f"a test of `{function}` is not JSON: {given!r:.60}, {expected!r:.60}") from None
    if not isinstance(given, list):
        raise ValueError(f"the input of `{function}` must be a list of arguments; got {given!r:.60}")
    try:
        json.dumps(given)
    except TypeError as error:
        raise ValueError(f"the input of `{function}` cannot be written as JSON ({error})") from None
    if isinstance(expected, list) and len(expected) == 1:  # APPS wraps some results in a list, and not others.
        return Call(function, given, [expected, expected[0]])
    return Call(function, given, [expected])


def _stream(value: object) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"an input or output must be text, or there must be a `fn_name`; got {value!r:.60}")
    return "\n".join(map(str, lines))


def _cell(row: Row, column: str) -> object:
    """None if there is none. JSON is decoded, also on the way into a nested column."""
    cell = lookup(row, column)
    outer, dot, inner = column.rpartition(".")
    if cell is MISSING and dot:
        cell = lookup(_cell(row, outer), inner)
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    is_nan = isinstance(cell, float) and math.isnan(cell)  # pandas's word for none
    return None if cell is MISSING or is_nan else as_plain(cell)


def _lines(cell: object) -> list[str]:
    return [line for line in (cell if isinstance(cell, list) else [cell]) if isinstance(line, str)]


def _text(row: Row, columns: Sequence[str]) -> str:
    return next((cell for column in columns if isinstance(cell := _cell(row, column), str) and cell), "")
