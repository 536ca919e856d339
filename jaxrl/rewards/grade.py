"""`jaxrl grade`: prints a reward's score for each row of a file."""

import asyncio
import contextlib
import json
import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TextIO

from jaxrl.config import RewardConfig
from jaxrl.errors import naming
from jaxrl.rewards.response_files import read_responses
from jaxrl.rewards.scoring import RewardFailed, Scorer
from jaxrl.rewards.types import Response, Score


def grade_file(path: str, config: RewardConfig) -> int:
    """Prints one JSON line per row, and a summary on stderr. Returns the number of rows whose reward failed."""
    with _private_stdout() as out, contextlib.closing(Scorer(config)) as scorer:
        total, group_sizes = _check_file(path, scorer)
        responses = (response for _, response in read_responses(path, scorer))
        scores = _score_in_order(scorer, responses, group_sizes, window=4 * config.concurrency)
        correct, failed = asyncio.run(_print_scores(scores, out))
    print(f"{correct:,} of {total:,} correct ({correct / total:.1%}); {failed:,} could not be scored.", file=sys.stderr)
    return failed


def _check_file(path: str, scorer: Scorer) -> tuple[int, Counter[int]]:
    """Refuses a bad file before anything is printed. Counts its rows, and each group's if the reward needs groups."""
    total = 0
    group_sizes: Counter[int] = Counter()
    for place, response in read_responses(path, scorer):
        total += 1
        if scorer.needs_group:
            group_sizes[response.group] += 1
        if scorer.check_row:
            with naming(place):
                scorer.check_row(response.row)
    return total, group_sizes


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


async def _print_scores(scores: AsyncIterator[Score | RewardFailed], out: TextIO) -> tuple[int, int]:
    """Returns the numbers of correct responses and of failures."""
    correct = 0
    failed = 0
    async for score in scores:
        line: dict[str, object]
        if isinstance(score, Score):
            line = {"correct": score.correct, "reward": score.reward, **score.parts}
            if score.turn_rewards:
                line["turn_rewards"] = score.turn_rewards
            if score.correct:
                correct += 1
        else:
            line = {"correct": False, "reward": None, "error": str(score)}
            failed += 1
        print(json.dumps(line), file=out, flush=True)
    return correct, failed


@dataclass
class _Batch:
    """Responses that are scored together: a whole group if the reward needs that, and otherwise one."""

    responses: list[Response] = field(default_factory=list)
    scoring: asyncio.Task[Sequence[Score | RewardFailed]] | None = None  # once it is complete


async def _score_in_order(
    scorer: Scorer, responses: Iterable[Response], group_sizes: Counter[int], window: int
) -> AsyncIterator[Score | RewardFailed]:
    """Yields a score or a failure for each response, in order.

    At most `window` are pending, unless the first of them waits for a later row of its group.
    """
    incomplete: defaultdict[int, _Batch] = defaultdict(_Batch)
    pending: deque[tuple[_Batch, int]] = deque()

    async def finished(keep: int) -> AsyncIterator[Score | RewardFailed]:
        while len(pending) > keep and (scoring := pending[0][0].scoring):
            _, position = pending.popleft()
            yield (await scoring)[position]

    for response in responses:
        batch = incomplete[response.group]
        pending.append((batch, len(batch.responses)))
        batch.responses.append(response)
        if len(batch.responses) >= group_sizes[response.group]:
            batch.scoring = asyncio.create_task(_score(scorer, batch.responses))
            del incomplete[response.group]
        async for score in finished(keep=window):
            yield score
    async for score in finished(keep=0):
        yield score


async def _score(scorer: Scorer, responses: list[Response]) -> Sequence[Score | RewardFailed]:
    try:
        if scorer.needs_answer and not all(response.answer for response in responses):
            raise RewardFailed("the label is empty")
        return await scorer.score_group(responses)
    except RewardFailed as error:
        return [error] * len(responses)
