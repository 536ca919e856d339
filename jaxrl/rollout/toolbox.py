"""Python functions as tools: their schemas, and running the model's calls."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from jaxrl.config.values import FunctionSpec, function_name
from jaxrl.data.cells import as_json, as_plain
from jaxrl.data.messages import read_schemas, tool_name
from jaxrl.data.types import Message, ToolSchema
from jaxrl.errors import UserError
from jaxrl.rollout.tool_formats import ToolCall
from jaxrl.samplers.types import EpisodeFailed
from jaxrl.user_code import describe_error, load_function

log = logging.getLogger("jaxrl")

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
_reported: set[tuple[str, type]] = set()  # each tool and kind of error that has been logged


@dataclass(frozen=True)
class Tool:
    function: Callable[..., object]
    schema: ToolSchema

    @property
    def name(self) -> str:
        return tool_name(self.schema)


def load_tools(specs: Iterable[FunctionSpec]) -> dict[str, Tool]:
    """The tools by name. Refuses a function whose signature and docstring give no schema."""
    tools: dict[str, Tool] = {}
    for spec in specs:
        if not isinstance(spec, str) and not callable(spec):
            raise UserError(f"A tool must be a function or file.py:function; got {spec!r:.80}.")
        function = load_function(spec)
        try:
            tool = Tool(function, _schema_of(function))
        except Exception as error:  # Type hints can raise anything.
            raise UserError(
                f"The tool {function_name(spec)} needs a type for each argument, and a docstring that describes each "
                f"under `Args:`. {str(error).rstrip('.!')}."
            ) from None
        if tool.name in tools:
            raise UserError(f"Two tools are named `{tool.name}`.")
        tools[tool.name] = tool
    return tools


def schemas_of(tools: Iterable[FunctionSpec | ToolSchema]) -> list[ToolSchema]:
    """The schemas of tools that are given as functions, as schemas, or as both."""
    loaded = [tool if isinstance(tool, dict) else next(iter(load_tools([tool]).values())).schema for tool in tools]
    return read_schemas(loaded)


async def run_calls(calls: list[ToolCall], tools: dict[str, Tool], *, drop_on_error: bool = False) -> list[Message]:
    """Runs the calls at once, and returns a `tool` message for each, in their order.

    The model is told of its own mistakes. It is told of a tool's exception too, unless that is to `drop_on_error`.
    """
    tasks = [asyncio.ensure_future(_answer(call, tools, drop_on_error)) for call in calls]
    try:
        texts = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [
        {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text}
        for call, text in zip(calls, texts, strict=True)
    ]


@functools.lru_cache(maxsize=256)
def _schema_of(function: Callable[..., object]) -> ToolSchema:
    from transformers.utils import get_json_schema  # slow to import

    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"The model cannot give `{parameter}` by name")
    schema = get_json_schema(function)
    schema["function"].pop("return", None)  # OpenAI's schemas, which models are trained on, have none.
    return schema


async def _answer(call: ToolCall, tools: dict[str, Tool], drop_on_error: bool) -> str:
    if mistake := call.error or _mistake_in(call, tools):
        return f"Error: {mistake}."
    function = tools[call.name].function
    result: object
    try:
        if inspect.iscoroutinefunction(function):
            result = function(**call.arguments)
        else:
            result = await asyncio.to_thread(_without_stop_iteration, function, call.arguments)
        if inspect.isawaitable(result):
            result = await result
    except (Exception, SystemExit) as error:
        failure = f"the tool `{call.name}` raised {describe_error(error, function)}"
        if drop_on_error or isinstance(error, SystemExit):
            raise EpisodeFailed(failure) from None
        if (call.name, type(error)) not in _reported:
            _reported.add((call.name, type(error)))
            log.warning("The model is told that %.300s. Later errors of this kind are not logged.", failure)
        return f"Error: {type(error).__name__}: {error}"
    return _text_of_result(result, call.name)


def _without_stop_iteration(function: Callable[..., object], arguments: dict[str, Any]) -> object:
    try:
        return function(**arguments)
    except StopIteration as error:  # A future cannot hold one, and its episode would wait for ever.
        raise RuntimeError("StopIteration").with_traceback(error.__traceback__) from None


def _mistake_in(call: ToolCall, tools: dict[str, Tool]) -> str:
    """What does not fit the tool's schema in the call's name, its arguments' names, or their outermost types."""
    if call.name not in tools:
        return f"there is no tool `{call.name}`. The tools are: {', '.join(tools) or 'none'}"
    parameters = tools[call.name].schema["function"]["parameters"]
    for name in parameters.get("required", ()):
        if name not in call.arguments:
            return f"`{call.name}` needs the argument `{name}`"
    for name, value in call.arguments.items():
        wanted = parameters["properties"].get(name)
        if wanted is None:
            return f"`{call.name}` has no argument `{name}`"
        if value is None and wanted.get("nullable"):
            continue
        kinds = [wanted["type"]] if isinstance(wanted.get("type"), str) else wanted.get("type", [])
        if kinds and not any(kind not in _JSON_TYPES or type(value) in _JSON_TYPES[kind] for kind in kinds):
            return f"the argument `{name}` of `{call.name}` must be of type {' or '.join(kinds)}"
        if "enum" in wanted and value not in wanted["enum"]:
            return f"the argument `{name}` of `{call.name}` must be one of {wanted['enum']}"
    return ""


def _text_of_result(result: object, name: str) -> str:
    if isinstance(result, str):
        return result
    if isinstance(result, bytes):
        return result.decode(errors="replace")
    try:
        return as_json(as_plain(result), name)
    except (UserError, ValueError, RecursionError):
        raise EpisodeFailed(
            f"the tool `{name}` returned a value of type {type(result).__name__}, which is neither text nor JSON data"
        ) from None
