"""How models write tool calls, and reading an answer as text and calls.

To add a family's format, add an entry to `FORMATS`. A model's is the first that reads back a call which its own chat
template wrote, so no entry names a model.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxrl.data.control_tokens import any_of
from jaxrl.data.thinking import without_start_of
from jaxrl.data.types import Message, ToolSchema


@dataclass(frozen=True)
class ToolCall:
    """A call that the model wrote. If it cannot be read, `error` says why, and it has no name."""

    id: str
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str = ""


def _json_values(text: str) -> list[object]:
    """The JSON values in `text`, which Llama separates with semicolons. One that cannot be read gives its error."""
    decoder = json.JSONDecoder(strict=False)  # Models write code with real line breaks.
    values: list[object] = []
    while text or not values:
        try:
            value, end = decoder.raw_decode(text)
        except (ValueError, RecursionError) as error:
            return [*values, error]
        values.append(value)
        text = text[end:].lstrip("; \n")
    return values


def _json_list(text: str) -> list[object]:
    first, *others = _json_values(text)
    return [*first, *others] if first and isinstance(first, list) else [first, *others]


def _python_calls(text: str) -> list[object]:
    from transformers.utils.chat_parsing.content_parsers import parse_content  # slow to import

    listed = re.sub(r"\)[ \t]*+\n\s*+(?=[\w.-]+\()", "), ", text)
    try:
        return parse_content(f"[{listed}]", "python-call-list", {})
    except ValueError:
        return [_Mistake("a call must be written as name(key=value), with values as in JSON")]


class _Mistake(str):
    """Stands for a call that cannot be read, and says why."""


@dataclass(frozen=True)
class ToolFormat:
    mark: str  # text that every call has, so that most turns need no parsing
    openings: tuple[str, ...]  # A call starts with one of these, so a stream holds back whatever follows.
    call: dict[str, Any]  # a field of a response template, as transformers documents them
    read_text: Callable[[str], list[object]] = _json_values  # gives the calls, where that field gives text
    is_whole_turn: bool = False  # A call can only start the answer.
    end_tokens: tuple[str, ...] = ()  # The model may end a turn with one of these where the template has another.
    # The token that ends a turn of calls, where the template shows results only after the calls that they answer.
    before_results: str = ""


def _tokens(pattern: str) -> str:
    """A pattern in which the bars and brackets of special tokens, such as <|end|> and [ARGS], are plain text."""
    return re.sub(r"<\|?\w+\|?>|\[[A-Z_]+\]", lambda token: re.escape(token[0]), pattern)


def _deepseek(name: str) -> str:
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


_DSML = "\uff5cDSML\uff5c"
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_NAMED_WITH_ID = {"function": {"id": "{id}", "name": "{name}", "arguments": "{content}"}}
_JSON = {"name": "json", "args": {}}
_VERBATIM = {"name": "text", "args": {"strip": False}}

# A parameter that is never closed ends with its call. Otherwise a turn that repeats one would take quadratic time.
FORMATS = {
    # Qwen2.5, Qwen3, SmolLM3 and Hermes: <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    "hermes": ToolFormat("<tool_call>", ("<tool_call>",), {"open": "<tool_call>", "close": "</tool_call>"}),
    # Llama 3.1 to 3.3, as the whole turn: {"name": "f", "parameters": {"a": 1}}
    "bare_json": ToolFormat(
        '"name"',
        ("<|python_tag|>", "{"),
        {
            "open_pattern": r"\A\s*(?:<\|python_tag\|>\s*)?"
            r'(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")'
        },
        is_whole_turn=True,
        end_tokens=("<|eom_id|>", "<|eot_id|>"),
    ),
    # Qwen3.5 and Qwen3-Coder: <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
    "qwen_xml": ToolFormat(
        "<function=",
        ("<tool_call>",),
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]*)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)"},
            "transform": _NAMED,
        },
    ),
    # DeepSeek-V4, whose parameters say whether they are text or JSON.
    "dsml": ToolFormat(
        f"<{_DSML}invoke",
        (f"<{_DSML}",),
        {
            "open_pattern": rf'(?:<{_DSML}tool_calls>\s*)?<{_DSML}invoke name="(?P<name>[^"]*)">',
            "close_pattern": rf"</{_DSML}invoke>(?:\s*</{_DSML}tool_calls>)?",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": rf'<{_DSML}parameter name="(?P<key>[^"]*)" string="(?P<string>true|false)">'
                rf"(?P<value>.*?)(?:</{_DSML}parameter>|\Z)",
                "value_parser_by": {"group": "string", "parsers": {"true": _VERBATIM, "false": _JSON}},
            },
            "transform": _NAMED,
        },
    ),
    # GLM-4.5: <tool_call>f <arg_key>a</arg_key> <arg_value>1</arg_value> </tool_call>
    "glm": ToolFormat(
        "<tool_call>",
        ("<tool_call>",),
        {
            "open_pattern": r"<tool_call>\s*(?P<name>[^\s<]*)",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)"
            },
            "transform": _NAMED,
        },
    ),
    # Gemma 4: <|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>
    "gemma": ToolFormat(
        "<|tool_call>",
        ("<|tool_call>",),
        {
            "open_pattern": _tokens(r"<|tool_call>\s*(?:call:)?(?P<name>[^{<\s]*)"),
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True, "allow_non_json": True},
            "transform": _NAMED,
        },
        before_results="<|tool_response>",
    ),
    # gpt-oss, which names the function before or after the channel:
    # <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>
    "harmony": ToolFormat(
        "to=",
        ("<|start|>",),
        {
            "open_pattern": _tokens(
                r"<|start|>assistant(?:<|channel|>\w*)?\s*to=(?:functions\.)?(?P<name>[^\s<]*+).{0,80}?<|message|>"
            ),
            "close": "<|call|>",
            "transform": _NAMED,
        },
        end_tokens=("<|return|>", "<|call|>", "<|end|>"),
        before_results="<|call|>",
    ),
    # DeepSeek-V3.1 has the name, a separator and the JSON. V3 has `function`, the separator, the name and a code block.
    "deepseek": ToolFormat(
        _deepseek("tool call begin"),
        (_deepseek("tool calls begin"), _deepseek("tool call begin")),
        {
            "open_pattern": rf"(?:{_deepseek('tool calls begin')}\s*)?{_deepseek('tool call begin')}"
            rf"(?:function{_deepseek('tool sep')})?(?P<name>[^\n<]*)(?:\n```json|{_deepseek('tool sep')})",
            "close_pattern": rf"(?:```\s?)?{_deepseek('tool call end')}(?:\s*{_deepseek('tool calls end')})?",
            "transform": _NAMED,
        },
    ),
    # Kimi K2: <|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>
    "kimi": ToolFormat(
        "<|tool_call_begin|>",
        ("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
        {
            "open_pattern": _tokens(
                r"(?:<|tool_calls_section_begin|>\s*)?<|tool_call_begin|>\s*+"
                r"(?P<id>(?:functions\.)?(?P<name>[^\s<:]*+)(?::\d+)?)\s*<|tool_call_argument_begin|>"
            ),
            "close_pattern": _tokens(r"<|tool_call_end|>(?:\s*<|tool_calls_section_end|>)?"),
            "transform": _NAMED_WITH_ID,
        },
    ),
    # Mistral 7B v0.3 and Nemo: [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]
    "mistral_list": ToolFormat("[TOOL_CALLS]", ("[TOOL_CALLS]",), {"open": "[TOOL_CALLS]"}, _json_list),
    # Mistral from Small 3.2 on, with or without the id: [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}
    "mistral": ToolFormat(
        "[TOOL_CALLS]",
        ("[TOOL_CALLS]",),
        {
            "open_pattern": _tokens(r"[TOOL_CALLS]\s*+(?P<name>[^\s\[]*+)(?:[CALL_ID])?(?P<id>\w*+)[ARGS]"),
            "close_pattern": _tokens(r"(?=[TOOL_CALLS])"),
            "transform": _NAMED_WITH_ID,
        },
    ),
    # Olmo 3, with a call on each line: <function_calls>f(a=1)</function_calls>
    "olmo": ToolFormat(
        "<function_calls>",
        ("<function_calls>",),
        {"open": "<function_calls>", "close": "</function_calls>"},
        _python_calls,
        end_tokens=("<|endoftext|>", "<|im_end|>"),
    ),
}


@dataclass(frozen=True)
class ParsedTurn:
    thinking: str  # with its marks
    answer: str
    beside_calls: str  # `answer` without the calls
    calls: list[ToolCall]
    reasoning: str = ""  # `thinking` without its marks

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
    calls: list[ToolCall] = []
    ids = set()
    for found in parsed["calls"]:
        for value in form.read_text(found) if isinstance(found, str) else [found["function"]]:
            # Kimi and Mistral write ids, and look for them in the results.
            own_id = value.get("id") if isinstance(value, dict) else None
            is_usable = own_id and isinstance(own_id, str) and own_id not in ids
            calls.append(_call_of(value, str(own_id) if is_usable else f"{id_prefix}_{len(calls)}"))
            ids.add(calls[-1].id)
    beside = parsed.get("content", "").strip()
    indent = answer[: len(answer) - len(answer.lstrip())]  # which a stream has sent before it sees any call
    return beside and indent + beside, calls


def before_calls(answer: str, form: ToolFormat) -> str:
    """The start of an unfinished answer that cannot turn out to be part of a call."""
    if form.is_whole_turn:
        start = without_start_of(answer, form.openings).lstrip()
        return answer if start and not start.startswith(form.openings) else ""
    return without_start_of(any_of(form.openings).split(answer, maxsplit=1)[0], form.openings)


def _call_of(value: object, call_id: str) -> ToolCall:
    match value:
        case {"name": str(name), **others}:
            arguments = others.get("arguments", others.get("parameters")) or {}
            if isinstance(arguments, str):  # as OpenAI's own calls have them
                arguments = _json_values(arguments)[0]
            if isinstance(arguments, dict):
                return ToolCall(call_id, name, arguments)
            return ToolCall(call_id, error=f"the arguments of `{name}` must be a JSON object")
        case _Mistake():
            return ToolCall(call_id, error=str(value))
        case Exception():
            return ToolCall(call_id, error=f"the call is not valid JSON: {value}")
    return ToolCall(call_id, error="the call must be a JSON object with a `name`")
