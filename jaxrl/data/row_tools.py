"""The tools that a row's prompt offers to the model."""

from collections.abc import Mapping, Sequence

from jaxrl.data.cells import MISSING, as_plain
from jaxrl.data.columns import lookup
from jaxrl.data.messages import read_schemas, tool_name
from jaxrl.data.types import Row, ToolSchema
from jaxrl.errors import UserError


def read_row_tools(row: Row, functions: Sequence[ToolSchema], place: str) -> list[ToolSchema] | None:
    """The schemas in the row's `tools` column, or None if it holds something else.

    `functions` are those that the episode can run, if it has any. The row then chooses among them, by schema or by
    name, and gets all of them if its cell is empty.
    """
    cell = lookup(row, "tools")
    if cell is MISSING or cell is None or (isinstance(cell, str) and not cell.strip()):
        return list(functions)
    cell = without_nulls(as_plain(cell))
    by_name = {tool_name(schema): schema for schema in functions}
    if functions and isinstance(cell, list):
        cell = [by_name.get(tool, {"name": tool}) if _is_name(tool) else tool for tool in cell]
    try:
        schemas = read_schemas(cell)
    except ValueError as error:
        if functions:
            raise UserError(f"{place}: {error}.") from None
        return None  # The column may be the user's own, for their reward.
    for name in map(tool_name, schemas):
        if functions and name not in by_name:
            raise UserError(
                f"{place}: the row has the tool `{name}`, but rollout.episode_args has only {', '.join(by_name)}."
            )
    return schemas


def without_nulls(value: object) -> object:
    """Drops null values at any depth. Arrow fills one in for each key that only other rows have."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _is_name(tool: object) -> bool:
    return isinstance(tool, str) and not tool.lstrip().startswith("{")
