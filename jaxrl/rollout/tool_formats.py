"""How models write tool calls, and reading a turn as thinking, text and calls.

To add a family's format, add an entry to `FORMATS`. A model's is the first that reads back a call which its own chat
template wrote, so no entry names a model.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from jaxrl.data.types import Message, ToolSchema


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote. If it cannot be read, `error` says why, and it has no name."""

    id: str
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str = ""


@dataclass(frozen=True)
class ToolFormat:
    mark: str  # text that every call has, so that most turns need no parsing
    call: dict[str, Any]  # a field of a response template, as transformers documents them
    end_tokens: tuple[str, str] = ("", "")  # one that ends a turn of calls, and the template's that it stands for


_DSML = "\uff5cDSML\uff5c"
_JSON = {"name": "json", "args": {}}
_VERBATIM = {"name": "text", "args": {"strip": False}}

# A parameter that is never closed ends with its call. Otherwise a turn that repeats one would take quadratic time.
FORMATS = {
    # Qwen2.5, Qwen3 and Hermes: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    "hermes": ToolFormat("<tool_call>", {"open": "<tool_call>", "close": "</tool_call>"}),
    # Llama 3.1 to 3.3, as the whole turn: {"name": "f", "parameters": {"a": 1}}
    "bare_json": ToolFormat(
        '"name"',
        {
            "open_pattern": r"\A\s*(?:<\|python_tag\|>\s*)?"
            r'(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")'
        },
        end_tokens=("<|eom_id|>", "<|eot_id|>"),
    ),
    # Qwen3-Coder: <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
    "qwen_xml": ToolFormat(
        "<function=",
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]*)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    ),
    # DeepSeek-V4, whose parameters say whether they are text or JSON.
    "dsml": ToolFormat(
        f"<{_DSML}invoke",
        {
            "open_pattern": rf'(?:<{_DSML}tool_calls>\s*)?<{_DSML}invoke name="(?P<name>[^"]*)">',
            "close_pattern": rf"</{_DSML}invoke>(?:\s*</{_DSML}tool_calls>)?",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": rf'<{_DSML}parameter name="(?P<key>[^"]*)" string="(?P<string>true|false)">'
                rf"(?P<value>.*?)(?:</{_DSML}parameter>|\Z)",
                "value_parser_by": {"group": "string", "parsers": {"true": _VERBATIM, "false": _JSON}},
            },
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    ),
}


@dataclass(frozen=True)
class ParsedTurn:
    thinking: str  # with its tags; it and `answer` make up the turn's text
    answer: str
    beside_calls: str  # `answer` without the calls
    calls: list[ToolCall]

    @property
    def reasoning(self) -> str:
        return self.thinking.strip().removeprefix("<think>").removesuffix("</think>").strip()

    def message(self) -> Message:
        """The answer as OpenAI's message. If any call cannot be read, all stay in the text."""
        if not self.calls or any(call.error for call in self.calls):
            return {"role": "assistant", "content": self.answer}
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in self.calls
        ]
        return {"role": "assistant", "content": self.beside_calls, "tool_calls": calls}


def split_thinking(text: str, *, opened: bool = False) -> tuple[str, str]:
    """Splits a turn behind its thinking. `opened` says that the prompt ended with `<think>`."""
    if not opened and not text.lstrip().startswith("<think>"):
        return "", text
    answer = text.partition("</think>")[2].lstrip()
    return text[: len(text) - len(answer)], answer


def read_calls(
    answer: str, form: ToolFormat, id_prefix: str, tools: list[ToolSchema] | None = None
) -> tuple[str, list[ToolCall]]:
    """Returns the text beside the calls, and the calls. `tools` give the types, in formats that spell none."""
    if form.mark not in answer:
        return answer, []
    from transformers.utils.chat_parsing import parse_response  # slow to import

    rest = {"repeats": True, "join": "", "content_args": {"strip": False}}
    template = {"start_anchor": "\0", "fields": {"content": rest, "calls": form.call | {"repeats": True}}}
    try:
        parsed = parse_response(answer, template, prefix="", tools=tools)
    except (ValueError, RecursionError):
        return answer, [ToolCall(f"{id_prefix}_0", error="an argument of the call is not valid JSON")]
    if "calls" not in parsed:
        return answer, []
    values = [value for found in parsed["calls"] for value in _values_in(found)]
    calls = [_call_of(value, f"{id_prefix}_{i}") for i, value in enumerate(values)]
    beside = parsed.get("content", "").strip()
    indent = answer[: len(answer) - len(answer.lstrip())]  # which a stream has sent before it sees any call
    return beside and indent + beside, calls


def _values_in(found: str | dict[str, Any]) -> list[object]:
    """What a call's region holds: the parser's result, or JSON values, which Llama separates with semicolons."""
    if not isinstance(found, str):
        return [found["function"]]
    decoder = json.JSONDecoder(strict=False)  # Models write code with real line breaks.
    values: list[object] = []
    while found or not values:
        try:
            value, end = decoder.raw_decode(found)
        except (ValueError, RecursionError) as error:
            return [*values, error]
        values.append(value)
        found = found[end:].lstrip("; \n")
    return values


def _call_of(value: object, call_id: str) -> ToolCall:
    match value:
        case {"name": str(name), **others}:
            arguments = others.get("arguments", others.get("parameters")) or {}
            if isinstance(arguments, str):  # as OpenAI's own calls have them
                arguments = _values_in(arguments)[0]
            if isinstance(arguments, dict):
                return ToolCall(call_id, name, arguments)
            return ToolCall(call_id, error=f"the arguments of `{name}` must be a JSON object")
        case Exception():
            return ToolCall(call_id, error=f"the call is not valid JSON: {value}")
    return ToolCall(call_id, error="the call must be a JSON object with a `name`")
