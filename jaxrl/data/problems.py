"""Loads a source into tokenised problems, and reports the rows that were dropped or repeated."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from jaxrl.config import DataConfig
from jaxrl.config.values import DataSource
from jaxrl.data.columns import ANSWER_COLUMNS, PROMPT_COLUMNS, find_column, read_label, require_column
from jaxrl.data.control_tokens import is_rendered
from jaxrl.data.conversations import read_prompt, read_prompt_as_released
from jaxrl.data.messages import for_template
from jaxrl.data.prompts import PromptRenderer
from jaxrl.data.repeats import MAX_EXAMPLES, PromptIndex, list_examples
from jaxrl.data.row_tools import read_row_tools
from jaxrl.data.sources import read_rows, source_name
from jaxrl.data.store import Problems
from jaxrl.data.token_checks import TokenChecks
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
    now: datetime | None = None,
    vocab_size: int | None = None,
) -> Problems:
    """Reads, renders and tokenises a source's rows, and logs what was kept and dropped.

    `split` is the default for data sets and the built-in task. `needs_answer=False` keeps rows with no label, and
    None does so if there is no column for one. `report=False` logs nothing, and allows that no problem is left.
    Messages call rows in memory by `setting`, the key that holds them: by default `data.train` or `data.eval`.
    `tools` are those that the episode can run. None reads and renders rows as jaxrl's first release did.
    `now` is the time that the chat template sees, and `vocab_size` the number of tokens that the model has.
    """
    setting = setting or ("data.train" if split == "train" else "data.eval")
    name = source_name(source, setting)
    # The keys describe the user's data; the built-in task can still be the other source.
    keys = DataConfig() if source == "arithmetic" else config
    prompt_names = [keys.prompt_key] if keys.prompt_key else PROMPT_COLUMNS
    answer_names = [keys.answer_key] if keys.answer_key else ANSWER_COLUMNS
    renderer = PromptRenderer(config, tokenizer, now)

    rows = read_rows(source, split, [*prompt_names, *answer_names], setting)
    place, first_row = next(rows)
    prompt_column = require_column(first_row, prompt_names, place, "Name the prompt's with data.prompt_key.")
    if needs_answer is None:
        needs_answer = find_column(first_row, answer_names) is not None
    loader = _Loader(name, renderer, TokenChecks(tokenizer, vocab_size), config, needs_answer, tools)
    if needs_answer or keys.answer_key:
        require_column(first_row, answer_names, place, "Name the label's with data.answer_key.")
    columns = _Columns(prompt_column, find_column(first_row, answer_names), answer_names)

    try:
        problems = Problems(loader.problems(chain([(place, first_row)], rows), columns), loader.prompts)
    except OSError as error:  # The source's own errors are UserErrors by now.
        raise UserError(
            f"Cannot keep the problems of {name} in {tempfile.gettempdir()}: {error}. Set TMPDIR to another folder."
        ) from None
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
        checks: TokenChecks,
        config: DataConfig,
        needs_answer: bool,
        tools: Sequence[ToolSchema] | None,
    ) -> None:
        self.prompts = PromptIndex(name)
        self._tools = tools
        self._name = name
        self._renderer = renderer
        self._checks = checks
        self._applies_template = config.chat
        self._max_prompt_tokens = config.max_prompt_tokens
        self._needs_answer = needs_answer
        self._too_long = f"with a prompt longer than data.max_prompt_tokens={config.max_prompt_tokens}"
        self._dropped: defaultdict[str, _Tally] = defaultdict(_Tally)  # by reason
        self._label_columns: dict[str, None] = {}  # those that any row has, in order
        self._unlabelled = _Tally()
        self._spelling_tokens = _Tally()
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
        label = f"label `{'` or `'.join(self._label_columns)}`" if self._label_columns else "no label"
        log.info(
            f"{name}: {len(problems):,} problems (prompt `{columns.prompt}`, {label}), "
            f"longest prompt {problems.longest_prompt} tokens."
        )
        for line in dropped:
            log.warning(f"{name}: dropped {line}.")
        unlabelled = self._unlabelled
        if unlabelled.count and self._label_columns:
            log.warning(f"{name}: {unlabelled.count:,} row(s) have an empty label, such as {unlabelled.places[0]}.")
        if (spelling := self._spelling_tokens).count:
            log.warning(
                f"{name}: {spelling.count:,} row(s) spell a special token, which the model gets as that token and not "
                f"as text ({list_examples(spelling.places, spelling.count)})."
            )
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
            shown = self._renderer.with_settings(messages)
            if self._applies_template and self._tools is not None:
                self._refuse_rendered(shown, place)
            if answer_column:
                self._label_columns[answer_column] = None
            if not answer:
                self._unlabelled.add(place)
            if token := self._checks.spelled_special(messages):
                self._spelling_tokens.add(f"{self._short(place)} has {token}")
            yield _RenderedRow(number, place, prompt, answer, row, shown, tools)

    def _refuse_rendered(self, messages: list[Message], place: str) -> None:
        for message in messages:
            if message["role"] == "user" and is_rendered(message["content"], self._renderer.end_of_prompt):
                raise UserError(
                    f"{place}: the prompt already holds a chat template's turns, and would get the template again: "
                    f"{message['content']!r:.60}. Take the markers out of the row and data.prompt_template. Or set "
                    "data.chat=False to send prompts as they are, and name the token that ends a turn, such as "
                    "<|im_end|>, in rollout.stop_tokens."
                )

    def _prompt_and_tools(self, messages: list[Message], row: Row, place: str) -> tuple[str, list[ToolSchema]]:
        if self._tools is None:
            return self._renderer.render(messages, place, as_written=True), []
        tools = read_row_tools(row, self._tools, place)
        if tools is None:
            self._without_schemas.add(place)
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
                self._checks.refuse_unknown(tokens, rendered.place)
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
        self._dropped[reason].add(self._short(place))

    def _short(self, place: str) -> str:
        """A warning names the source once, and separates its examples with commas."""
        return place.removeprefix(f"{self._name}, ").replace(", ", " ")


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
