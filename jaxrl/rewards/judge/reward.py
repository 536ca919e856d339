"""Asks the judge until it gives a verdict."""

import asyncio
import json
import logging
import random
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from jaxrl.config import RewardConfig
from jaxrl.config.fields import setting
from jaxrl.data.cells import MISSING, as_json, as_plain, as_text
from jaxrl.data.columns import lookup
from jaxrl.data.types import Row
from jaxrl.errors import UserError
from jaxrl.rewards.arguments import read_arguments
from jaxrl.rewards.grader import Grader, RewardFailed
from jaxrl.rewards.judge.client import Busy, Client, NoAnswer, Refused
from jaxrl.rewards.judge.prompt import make_question
from jaxrl.rewards.types import Response, Score

log = logging.getLogger("jaxrl")
T = TypeVar("T")

_FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 60.0
_ATTEMPTS_AT_START = 3
_jitter = random.Random()  # not the global generator, which a user's episode may have seeded


@dataclass(frozen=True)
class _Arguments:
    url: str = setting("", "The server's base address.")
    model: str = setting("", "The model's name there.")
    rubric: str = setting("", "What makes a response good.")
    api_key_env: str = setting("", "The environment variable that holds the key, if the server needs one.")
    max_score: float = setting(10.0, "The top of the judge's scale, which is a reward of 1.", above=0)
    threshold: float = setting(0.5, "The least reward that is correct.", low=0, high=1)
    show_label: bool = setting(True, "Whether the judge sees the row's label.")
    columns: tuple[str, ...] = setting((), "Other columns that it sees.")
    request: dict[str, object] = setting({}, "More fields for each request, such as `temperature`.")
    attempts: int = setting(6, "Most requests for one response.", low=1)


class Judge(Grader):
    def __init__(self, config: RewardConfig, inner: Mapping[str, Grader]) -> None:
        arguments = read_arguments(_Arguments, config, required=["url", "model", "rubric"])
        _check(arguments)
        self.checks_rows = bool(arguments.columns)
        self._arguments = arguments
        self._slots = asyncio.Semaphore(config.concurrency)
        fields = {**arguments.request, "model": arguments.model}
        self._client = Client(arguments.url, arguments.api_key_env, fields, config.timeout)

    async def start(self) -> None:
        """Makes one small request, which shows a wrong address, model, key or field."""
        greeting = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Say OK."}]
        try:
            await _retry(lambda _: self._client.complete(greeting), min(self._arguments.attempts, _ATTEMPTS_AT_START))
        except Busy as error:
            log.warning("The judge at %s is busy: %s", self._client.url, error)
        except (Refused, NoAnswer) as error:
            raise UserError(f"The judge at {self._client.url} cannot be used: {error}") from None

    def check_row(self, row: Row) -> None:
        self._read_columns(row)

    async def score(self, response: Response) -> Score:
        arguments = self._arguments
        try:
            async with self._slots:  # held while it waits, so that a busy server gets fewer requests
                verdict = await _retry(partial(self._ask, response), arguments.attempts)
        except (Refused, NoAnswer, UserError) as error:
            raise RewardFailed(f"judge: {error}") from None
        reward = verdict / arguments.max_score
        return Score(reward, reward >= arguments.threshold, {})

    async def close(self) -> None:
        await self._client.close()

    async def _ask(self, response: Response, attempt: int) -> float:
        arguments = self._arguments
        references = {"answer": response.answer} if arguments.show_label and response.answer else {}
        references |= self._read_columns(response.row)
        conversation = response.messages or [{"role": "assistant", "content": response.text}]
        question = make_question(arguments.rubric, conversation, references, arguments.max_score, attempt)
        reply = await self._client.complete(question.messages)
        verdict = question.read_verdict(reply)
        if verdict is not None:
            return verdict
        if not reply:
            raise NoAnswer("the reply is empty or was cut off. Raise `max_tokens` in the judge's `request`")
        raise NoAnswer(f"no score from 0 to {arguments.max_score:g} in the reply: {self._client.quote(reply)}")

    def _read_columns(self, row: Row) -> dict[str, str]:
        texts = {}
        for column in self._arguments.columns:
            cell = as_plain(lookup(row, column))
            if cell is MISSING:
                raise UserError(f"no column `{column}` to show to the judge. There are: {', '.join(row):.300}.")
            texts[column] = as_json(cell, column) if isinstance(cell, list | dict) else as_text(cell, column)
        return texts


async def _retry(ask: Callable[[int], Awaitable[T]], attempts: int) -> T:
    """Calls `ask` with each attempt's number, and waits twice as long after each NoAnswer."""
    wait = _FIRST_WAIT_SECONDS
    for attempt in range(attempts - 1):
        try:
            return await ask(attempt)
        except NoAnswer as error:
            asked_for = error.retry_after if isinstance(error, Busy) else 0.0
        await asyncio.sleep(min(max(wait, asked_for), _LONGEST_WAIT_SECONDS) * _jitter.uniform(1, 1.5))
        wait *= 2
    return await ask(attempts - 1)


def _check(arguments: _Arguments) -> None:
    if not all(isinstance(column, str) for column in arguments.columns):
        raise UserError(f"judge's columns must be a list of names; got {arguments.columns!r:.60}.")
    for field in ("model", "messages", "stream", "api_key"):
        if field in arguments.request:
            raise UserError(f"judge's request cannot set `{field}`.")
    try:
        json.dumps(arguments.request, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UserError(f"judge's request must be JSON: {error}.") from None
