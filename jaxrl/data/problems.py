"""Loads a source into tokenised problems, and reports the rows that were dropped or repeated."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from jaxrl.config import DataConfig
from jaxrl.config.values import DataSource
from jaxrl.data.columns import ANSWER_COLUMNS, PROMPT_COLUMNS, find_column, read_label, require_column
from jaxrl.data.conversations import read_prompt, read_prompt_as_released
from jaxrl.data.messages import for_template
from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.repeats import MAX_EXAMPLES, PromptIndex, list_examples
from jaxrl.data.row_tools import read_row_tools
from jaxrl.data.sources import read_rows, source_name
from jaxrl.data.store import Problems
from jaxrl.data.types import Message, PlacedRows, Problem, Row, ToolSchema
from jaxrl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("jaxrl")

# The tokenizer gets prompts in batches, which end at whichever of these comes first.
_BATCH_ROWS = 512
_BATCH_CHARS = 1_000_000
# Far above any tokenizer's rate. Longer text is dropped without the cost of tokenising it.
_MAX_CHARS_PER_TOKEN = 256


def load_problems(
    source: DataSource,
    split: Literal["train", "test"],
    config: DataConfig,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    needs_answer: bool | None = True,
    setting: str | None = None,
    report: bool = True,
    tools: Sequence[ToolSchema] | None = (),
) -> Problems:
    """Reads, renders and tokenises a source's rows, and logs what was kept and dropped.

    `split` is the default for data sets and the built-in task. `needs_answer=False` keeps rows with no label, and
    None does so if there is no column for one. `report=False` logs nothing, and allows that no problem is left.
    Messages call rows in memory by `setting`, the key that holds them: by default `data.train` or `data.eval`.
    `tools` are those that the episode can run. None renders rows as jaxrl did before it had function calling.
    """
    setting = setting or ("data.train" if split == "train" else "data.eval")
    name = source_name(source, setting)
    # The keys describe the user's data; the built-in task can still be the other source.
    keys = DataConfig() if source == "arithmetic" else config
    prompt_names = [keys.prompt_key] if keys.prompt_key else PROMPT_COLUMNS
    answer_names = [keys.answer_key] if keys.answer_key else ANSWER_COLUMNS
    renderer = PromptRenderer(config, tokenizer)

    rows = read_rows(source, split, [*prompt_names, *answer_names], setting)
    place, first_row = next(rows)
    prompt_column = require_column(first_row, prompt_names, place, "Name the prompt's with data.prompt_key.")
    if needs_answer is None:
        needs_answer = find_column(first_row, answer_names) is not None
    loader = _Loader(name, renderer, config.max_prompt_tokens, needs_answer, tools)
    if needs_answer or keys.answer_key:
        require_column(first_row, answer_names, place, "Name the label's with data.answer_key.")
    columns = _Columns(prompt_column, find_column(first_row, answer_names), answer_names)

    try:
        problems = Problems(loader.problems(chain([(place, first_row)], rows), columns), loader.prompts)
    except OSError as error:  # The source's own errors are UserErrors by now.
        raise UserError(
            f"Cannot keep the problems of {name} in {tempfile.gettempdir()}: {error}. Set TMPDIR to another folder."
        ) from None
    problems.has_tools = loader.has_tools
    problems.dropped = loader.too_long_count
    if report:
        loader.report(problems, columns)
    return problems


class _Columns(NamedTuple):
    """The columns that the first row has. If it has no label, each later row may have one of `answer_names`."""

    prompt: str
    answer: str | None
    answer_names: Sequence[str]


class _RenderedRow(NamedTuple):
    number: int
    place: str
    prompt: str
    answer: str
    row: Row
    messages: list[Message]
    tools: list[ToolSchema]


@dataclass
class _Tally:
    """A count of rows, with the places of the first few."""

    count: int = 0
    places: list[str] = field(default_factory=list)

    def add(self, place: str) -> None:
        self.count += 1
        if self.count <= MAX_EXAMPLES:
            self.places.append(place)


class _Loader:
    """Makes problems in one pass over a source, and counts what the report needs."""

    def __init__(
        self,
        name: str,
        renderer: PromptRenderer,
        max_prompt_tokens: int,
        needs_answer: bool,
        tools: Sequence[ToolSchema] | None,
    ) -> None:
        self.prompts = PromptIndex(name)
        self.has_tools = False
        self._tools = tools
        self._name = name
        self._renderer = renderer
        self._max_prompt_tokens = max_prompt_tokens
        self._needs_answer = needs_answer
        self._too_long = f"with a prompt longer than data.max_prompt_tokens={max_prompt_tokens}"
        self._dropped: defaultdict[str, _Tally] = defaultdict(_Tally)  # by reason
        self._unlabelled = _Tally()
        self._without_schemas = _Tally()
        self._shows_tools: bool | None = None  # known from the first row that has any

    @property
    def too_long_count(self) -> int:
        return self._dropped.get(self._too_long, _Tally()).count

    def problems(self, rows: PlacedRows, columns: _Columns) -> Iterator[Problem]:
        for batch in _batches(self._render(rows, columns)):
            yield from self._tokenise(batch)

    def report(self, problems: Problems, columns: _Columns) -> None:
        """Logs what was loaded and warns of the rest. Raises UserError if nothing is left."""
        name = self._name
        dropped = [
            f"{tally.count:,} {reason} ({list_examples(tally.places, tally.count)})"
            for reason, tally in self._dropped.items()
        ]
        if not problems:
            raise UserError(f"{name}: no problem is left after dropping {' and '.join(dropped)}.")
        label = f"label `{columns.answer}`" if columns.answer else "no label"
        log.info(
            f"{name}: {len(problems):,} problems (prompt `{columns.prompt}`, {label}), "
            f"longest prompt {problems.longest_prompt} tokens."
        )
        for line in dropped:
            log.warning(f"{name}: dropped {line}.")
        unlabelled = self._unlabelled
        if unlabelled.count:
            log.warning(f"{name}: {unlabelled.count:,} row(s) have an empty label, such as {unlabelled.places[0]}.")
        if self._shows_tools is False:
            log.warning(f"{name}: the rows have `tools`, but the prompts do not show them. Set data.chat_template.")
        if (odd := self._without_schemas).count:
            log.warning(
                f"{name}: the `tools` of {odd.count:,} row(s) are no list of function schemas, so the model does not "
                f"see them, such as {odd.places[0]}."
            )
        self.prompts.warn_of_repeats()

    def _render(self, rows: PlacedRows, columns: _Columns) -> Iterator[_RenderedRow]:
        read = read_prompt_as_released if self._tools is None else read_prompt
        for number, (place, row) in enumerate(rows):
            messages = read(row, columns.prompt, place)
            answer_column = columns.answer or find_column(row, columns.answer_names)
            answer = read_label(row, answer_column, place, required=self._needs_answer)
            if not messages:
                self._drop(place, "with an empty prompt")
                continue
            if self._needs_answer and not answer:
                self._drop(place, "with an empty label")
                continue
            prompt, tools = self._prompt_and_tools(messages, row, place)
            if len(prompt) > self._max_prompt_tokens * _MAX_CHARS_PER_TOKEN:
                self._drop(place, self._too_long)
                continue
            _refuse_lone_surrogates(prompt + answer, place)
            if columns.answer and not answer:
                self._unlabelled.add(place)
            yield _RenderedRow(number, place, prompt, answer, row, self._renderer.with_settings(messages), tools)

    def _prompt_and_tools(self, messages: list[Message], row: Row, place: str) -> tuple[str, list[ToolSchema]]:
        if self._tools is None:
            return self._renderer.render(messages, place), []
        tools = read_row_tools(row, self._tools, place)
        if tools is None:
            self._without_schemas.add(place)
        self.has_tools = self.has_tools or bool(tools) or any("tool_calls" in message for message in messages)
        prompt = self._renderer.render(for_template(messages), place, tools)
        if tools and self._shows_tools is None:
            self._shows_tools = prompt != self._renderer.render(for_template(messages), place)
        return prompt, tools or []

    def _tokenise(self, batch: list[_RenderedRow]) -> Iterator[Problem]:
        encoded = self._renderer.encode([rendered.prompt for rendered in batch])
        for rendered, tokens in zip(batch, encoded, strict=True):
            if not tokens:
                self._drop(rendered.place, "with an empty prompt")
            elif len(tokens) > self._max_prompt_tokens:
                self._drop(rendered.place, self._too_long)
            else:
                self.prompts.add(rendered.number, rendered.prompt, rendered.answer)
                yield Problem(
                    rendered.number,
                    np.array(tokens, np.int32),
                    rendered.answer,
                    rendered.row,
                    rendered.messages,
                    tools=rendered.tools,
                )

    def _drop(self, place: str, reason: str) -> None:
        # The warning names the source once, and separates its examples with commas.
        self._dropped[reason].add(place.removeprefix(f"{self._name}, ").replace(", ", " "))


def _batches(rows: Iterable[_RenderedRow]) -> Iterator[list[_RenderedRow]]:
    batch = []
    characters = 0
    for rendered in rows:
        batch.append(rendered)
        characters += len(rendered.prompt)
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


def _refuse_lone_surrogates(text: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeError as error:
        raise UserError(f"{place}: the text has half of a Unicode character ({error}).") from None
