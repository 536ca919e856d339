"""The `by_column` reward: a column of the row chooses among other rewards."""

import contextlib
import dataclasses
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jaxrl.config import RewardConfig
from jaxrl.config.fields import setting
from jaxrl.data.cells import MISSING, as_plain, as_text
from jaxrl.data.columns import lookup, read_label
from jaxrl.data.types import Row
from jaxrl.errors import UserError
from jaxrl.rewards.arguments import read_arguments, read_entry
from jaxrl.rewards.grader import Grader, RewardFailed, gather_or_cancel
from jaxrl.rewards.types import Response, Score


@dataclass(frozen=True)
class _Arguments:
    rewards: dict[str, object] = setting({}, "A reward for each value of the column.")
    column: str = setting("data_source", "Dots reach into nested columns.")
    default: object = setting(None, "The reward for any other value. Unset, such a row is refused.")


class ByColumn(Grader):
    def __init__(self, config: RewardConfig, inner: Mapping[str, Grader]) -> None:
        arguments = read_arguments(_Arguments, config)
        self._column = arguments.column
        # None stands for every other value.
        self._choices: dict[str | None, Grader] = {str(value): inner[f"rewards.{value}"] for value in arguments.rewards}
        if "default" in inner:
            self._choices[None] = inner["default"]
        self.needs_answer = all(grader.needs_answer for grader in inner.values())
        self.checks_rows = None not in self._choices

    @staticmethod
    def inner_rewards(config: RewardConfig) -> dict[str, RewardConfig]:
        arguments = read_arguments(_Arguments, config, required=["rewards", "column"])
        entries = {f"rewards.{value}": entry for value, entry in arguments.rewards.items()}
        if arguments.default is not None:
            entries["default"] = arguments.default
        return {place: read_entry(entry, config, place) for place, entry in entries.items()}

    def check_row(self, row: Row) -> None:
        self._choices[self._choose(row)].check_row(row)

    async def score_all(self, responses: Sequence[Response]) -> list[Score]:
        # A group's rows nearly always agree, but an episode may edit its own.
        positions: defaultdict[str | None, list[int]] = defaultdict(list)
        try:
            for position, response in enumerate(responses):
                positions[self._choose(response.row)].append(position)
        except UserError as error:
            raise RewardFailed(f"by_column: {error}") from None
        by_choice = await gather_or_cancel(
            self._score_with(choice, [responses[position] for position in chosen])
            for choice, chosen in positions.items()
        )
        scores: dict[int, Score] = {}
        for chosen, their_scores in zip(positions.values(), by_choice, strict=True):
            scores.update(zip(chosen, their_scores, strict=True))
        return [scores[position] for position in range(len(responses))]

    def _choose(self, row: Row) -> str | None:
        cell = lookup(row, self._column)
        value = as_text(as_plain(cell), f"`{self._column}`").strip()
        if value in self._choices:
            return value
        if None in self._choices:
            return None
        if cell is MISSING:
            raise UserError(f"no column `{self._column}` to choose a reward by. There are: {', '.join(row):.300}.")
        raise UserError(
            f"no reward for `{self._column}` {value!r:.80}. by_column has {', '.join(map(repr, self._choices)):.300}; "
            "add this one to its `rewards`, or give it a `default`."
        )

    async def _score_with(self, choice: str | None, responses: list[Response]) -> list[Score]:
        grader = self._choices[choice]
        if grader.needs_answer and not self.needs_answer:
            responses = [dataclasses.replace(response, answer=_strict_label(response.answer)) for response in responses]
        part = f"{self._column}/{'default' if choice is None else choice}"
        scores = await grader.score_all(responses)
        return [dataclasses.replace(score, parts={**score.parts, part: score.reward}) for score in scores]


def _strict_label(label: str) -> str:
    """The label as `math` would have had it alone. Rows were loaded leniently, for the choices that need no label."""
    cell: object = label
    if label.startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            if len(items := json.loads(label)) <= 1:  # Longer ones may be text, such as the interval [1, 2].
                cell = items
    try:
        strict = read_label({"label": cell}, "label", "by_column", required=True)
    except UserError as error:
        raise RewardFailed(str(error)) from None
    if not strict:
        raise RewardFailed("by_column: the label is empty")
    return strict
