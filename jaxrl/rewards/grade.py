"""`jaxrl grade`: prints a reward's score for each row of a file."""

import asyncio
import contextlib
import json
import os
import sys
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import chain
from typing import TextIO

from jaxrl.config import RewardConfig
from jaxrl.data.cells import as_text
from jaxrl.data.columns import ANSWER_COLUMNS, find_column, lookup, read_cell, read_label, require_column
from jaxrl.data.sources import read_rows
from jaxrl.errors import UserError
from jaxrl.rewards.scoring import RewardFailed, Scorer
from jaxrl.rewards.types import Response, Score

RESPONSE_COLUMNS = ("response", "completion", "output")


def grade_file(path: str, config: RewardConfig) -> int:
    """Prints one JSON line per row, and a summary on stderr. Returns the number of rows whose reward failed."""
    with _private_stdout() as out, contextlib.closing(Scorer(config)) as scorer:
        # A first pass refuses a bad file before anything is printed.
        total = sum(1 for _ in _read_responses(path, scorer.needs_answer))
        scores = _score_in_order(scorer, _read_responses(path, scorer.needs_answer), window=4 * config.concurrency)
        correct, failed = asyncio.run(_print_scores(scores, out))
    print(f"{correct:,} of {total:,} correct ({correct / total:.1%}); {failed:,} could not be scored.", file=sys.stderr)
    return failed


@contextlib.contextmanager
def _private_stdout() -> Iterator[TextIO]:
    """Yields the standard output. Meanwhile, what a reward or its subprocesses print goes to standard error."""
    stdout = sys.stdout
    stdout.flush()
    with open(os.dup(1), "w") as original, contextlib.redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield original if stdout is sys.__stdout__ else stdout
        finally:
            stdout.flush()
            os.dup2(original.fileno(), 1)


def _read_responses(path: str, needs_answer: bool) -> Iterator[Response]:
    rows = read_rows(path, "test", [*RESPONSE_COLUMNS, *ANSWER_COLUMNS])
    first_place, first = next(rows)
    column = require_column(first, RESPONSE_COLUMNS, first_place)
    answer_column = require_column(first, ANSWER_COLUMNS, first_place) if needs_answer else None
    for place, row in chain([(first_place, first)], rows):
        text = read_cell(row, column, place)
        if isinstance(text, list | dict):
            raise UserError(f"{place}: `{column}` must be text; got {text!r:.60}.")
        yield Response(
            text=as_text(text, place),
            tokens=_read_tokens(lookup(row, "tokens"), place),
            finish_reason=as_text(lookup(row, "finish_reason"), place).strip().lower() or "stop",
            answer=read_label(row, answer_column or find_column(row, ANSWER_COLUMNS), place, required=needs_answer),
            row=row,
        )


def _read_tokens(cell: object, place: str) -> list[int]:
    if isinstance(cell, str) and cell.startswith("["):  # The only way for a CSV cell to hold a list.
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):
            raise UserError(f"{place}: `tokens` must be a list such as [1, 2]; got {cell!r:.60}.") from None
    return cell if isinstance(cell, list) else []  # A column of that name may be a count.


async def _print_scores(scores: AsyncIterator[Score | RewardFailed], out: TextIO) -> tuple[int, int]:
    """Returns the numbers of correct responses and of failures."""
    correct = 0
    failed = 0
    async for score in scores:
        line: dict[str, object]
        if isinstance(score, Score):
            line = {"correct": score.correct, "reward": score.reward, **score.parts}
            if score.correct:
                correct += 1
        else:
            line = {"correct": False, "reward": None, "error": str(score)}
            failed += 1
        print(json.dumps(line), file=out, flush=True)
    return correct, failed


async def _score_in_order(
    scorer: Scorer, responses: Iterable[Response], window: int
) -> AsyncIterator[Score | RewardFailed]:
    """Yields a score or a failure for each response, in order, with at most `window` of them pending."""

    async def score(response: Response) -> Score | RewardFailed:
        if scorer.needs_answer and not response.answer:
            return RewardFailed("the label is empty")
        try:
            return await scorer.score(response)
        except RewardFailed as error:
            return error

    pending: deque[asyncio.Task] = deque()
    for response in responses:
        pending.append(asyncio.create_task(score(response)))
        if len(pending) >= window:
            yield await pending.popleft()
    while pending:
        yield await pending.popleft()
