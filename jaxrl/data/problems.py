"""Loading a source into tokenised problems, with a report of what was dropped or repeated."""

import hashlib
import heapq
import logging
import mmap
import pickle
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Literal, overload

import numpy as np

from jaxrl.config import DataConfig
from jaxrl.data.columns import ANSWER_COLUMNS, PROMPT_COLUMNS, find_column, lookup, read_label, require_column
from jaxrl.data.prompts import PromptRenderer, read_messages
from jaxrl.data.sources import read_rows
from jaxrl.data.types import Problem
from jaxrl.errors import UserError

log = logging.getLogger("jaxrl")

_BATCH_ROWS, _BATCH_CHARS = 512, 1_000_000
# Far above any tokenizer's rate. Longer text is dropped without the cost of tokenising it.
_MAX_CHARS_PER_TOKEN = 256
_SHOWN = 5


class Problems(Sequence[Problem]):
    """Problems in a memory-mapped temporary file, so that a row costs a few integers of memory."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.longest_prompt = 0
        self.dropped = 0  # Over-long prompts.
        self._offsets = array("q", [0])
        content = hashlib.sha256()
        with tempfile.TemporaryFile() as file:
            for problem in problems:
                self.longest_prompt = max(self.longest_prompt, len(problem.tokens))
                tokens = problem.tokens.astype("<i4").tobytes()
                content.update(f"{len(tokens)} {problem.answer!a}".encode() + tokens)
                size = file.write(pickle.dumps((problem.index, tokens, problem.answer, problem.row)))
                self._offsets.append(self._offsets[-1] + size)
            file.flush()
            self._records = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if len(self) else b""
        self.fingerprint = content.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, position: int) -> Problem: ...
    @overload
    def __getitem__(self, position: slice) -> list[Problem]: ...
    def __getitem__(self, position: int | slice) -> Problem | list[Problem]:
        chosen = range(len(self))[position]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        index, tokens, answer, row = pickle.loads(self._records[self._offsets[chosen] : self._offsets[chosen + 1]])
        return Problem(index, np.frombuffer(tokens, "<i4").astype(np.int32), answer, row)


def load_problems(
    source: str, split: Literal["train", "test"], config: DataConfig, tokenizer: Any, *, needs_answer: bool = True
) -> Problems:
    """`split` is the default for data sets and the built-in task. `needs_answer=False` keeps rows with no label."""
    loader = _Loader(config, tokenizer, needs_answer)
    problems = Problems(loader.problems(source, split))
    problems.dropped = len(loader.dropped[loader.too_long])
    dropped = [f"{len(rows):,} {why} ({_rows(rows)})" for why, rows in loader.dropped.items() if rows]
    if not problems:
        raise UserError(f"{source}: no problem is left after dropping {' and '.join(dropped)}.")
    log.info(
        f"{source}: {len(problems):,} problems ({loader.columns}), longest prompt {problems.longest_prompt} tokens."
    )
    for line in dropped:
        log.warning(f"{source}: dropped {line}.")
    _report_repeats(source, np.frombuffer(loader.keys, np.int64).reshape(-1, 3))
    return problems


class _Loader:
    """One pass over a source, which leaves behind what the report needs."""

    def __init__(self, config: DataConfig, tokenizer: Any, needs_answer: bool) -> None:
        self._config, self._needs_answer = config, needs_answer
        self._renderer = PromptRenderer(config, tokenizer)
        self.too_long = f"with a prompt longer than data.max_prompt_tokens={config.max_prompt_tokens}"
        self.columns = ""
        self.dropped: dict[str, array] = defaultdict(lambda: array("q"))  # Row numbers, by reason.
        self.keys = array("q")  # For each kept row: its number, a hash of its prompt and a hash of its label.

    def problems(self, source: str, split: str) -> Iterator[Problem]:
        batch, chars = [], 0
        for entry in self._rendered(source, split):
            batch.append(entry)
            chars += len(entry[1])
            if len(batch) == _BATCH_ROWS or chars > _BATCH_CHARS:
                yield from self._tokenised(batch)
                batch, chars = [], 0
        if batch:
            yield from self._tokenised(batch)

    def _rendered(self, source: str, split: str) -> Iterator[tuple[int, str, str, dict[str, Any]]]:
        config = self._config
        # The keys describe the user's files; the built-in task can still be the other source.
        prompt_key, answer_key = ("", "") if source == "arithmetic" else (config.prompt_key, config.answer_key)
        prompt_names = [prompt_key] if prompt_key else PROMPT_COLUMNS
        answer_names = [answer_key] if answer_key else ANSWER_COLUMNS
        rows = read_rows(source, split, [*prompt_names, *answer_names])
        where, first = next(rows)
        prompt_column = require_column(first, prompt_names, where, "Name the prompt's with data.prompt_key.")
        if self._needs_answer or answer_key:
            require_column(first, answer_names, where, "Name the label's with data.answer_key.")
        answer_column = find_column(first, answer_names)
        self.columns = f"prompt `{prompt_column}`, " + (f"label `{answer_column}`" if answer_column else "no label")

        for index, (place, row) in enumerate(chain([(where, first)], rows)):
            messages = read_messages(lookup(row, require_column(row, [prompt_column], place)), place)
            answer = read_label(
                row, answer_column or find_column(row, answer_names), place, required=self._needs_answer
            )
            if not messages:
                self.dropped["with an empty prompt"].append(index)
            elif self._needs_answer and not answer:
                self.dropped["with an empty label"].append(index)
            elif len(text := self._renderer.render(messages, place)) > config.max_prompt_tokens * _MAX_CHARS_PER_TOKEN:
                self.dropped[self.too_long].append(index)
            else:
                try:
                    (text + answer).encode()
                except UnicodeError as error:
                    raise UserError(f"{place}: the text has half of a Unicode character ({error}).") from None
                yield index, text, answer, row

    def _tokenised(self, batch: list[tuple[int, str, str, dict[str, Any]]]) -> Iterator[Problem]:
        encoded = self._renderer.encode([text for _, text, _, _ in batch])
        for (index, text, answer, row), tokens in zip(batch, encoded, strict=True):
            if not tokens:
                self.dropped["with an empty prompt"].append(index)
            elif len(tokens) > self._config.max_prompt_tokens:
                self.dropped[self.too_long].append(index)
            else:
                self.keys.extend((index, hash(text), hash(answer)))
                yield Problem(index, np.array(tokens, np.int32), answer, row)


def _report_repeats(source: str, keys: np.ndarray) -> None:
    rows, prompts, labels = keys.T
    _, first, group = np.unique(prompts, return_index=True, return_inverse=True)
    original = first[group]

    def examples(positions: np.ndarray) -> str:
        pairs = [f"{rows[original[position]]} and {rows[position]}" for position in positions[:_SHOWN]]
        return f"rows {', '.join(pairs)}{', ...' * (len(positions) > _SHOWN)}"

    if len(repeats := np.flatnonzero(original != np.arange(len(rows)))):
        log.warning(f"{source}: kept {len(repeats):,} duplicates of an earlier prompt ({examples(repeats)}).")
    if len(conflicts := np.flatnonzero(labels != labels[original])):
        count = len(np.unique(group[conflicts]))
        log.warning(f"{source}: conflicting labels for {count:,} of the prompts ({examples(conflicts)}).")


def _rows(numbers: Sequence[int]) -> str:
    shown = ", ".join(map(str, heapq.nsmallest(_SHOWN, numbers)))
    return f"row{'s' * (len(numbers) > 1)} {shown}{', ...' * (len(numbers) > _SHOWN)}"
