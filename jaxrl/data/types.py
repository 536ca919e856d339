"""What passes between the readers of data, and from them to the rest of the trainer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Row = dict[str, object]
Message = dict[str, Any]  # in OpenAI's form: `role`, `content`, and perhaps `tool_calls` or `tool_call_id`
ToolSchema = dict[str, Any]  # in OpenAI's form: `type`, and `function` with `name`, `description` and `parameters`
# Each row comes with its place, in words for a message: `train.jsonl, line 3` or `data.train, row 2`.
PlacedRows = Iterator[tuple[str, Row]]


@dataclass(frozen=True)
class Problem:
    """A row of the data with its prompt tokenised. An episode starts from one."""

    index: int  # Row number in the source, from 0.
    tokens: np.ndarray  # The rendered prompt: int32, at least one token.
    answer: str  # The label; empty if there is none.
    row: dict[str, Any]  # The whole source row, whose types only the user knows.
    messages: list[Message] = field(default_factory=list)  # What `tokens` were rendered from.
    task: str = ""  # Its name in `tasks`; empty in a run that has none.
    tools: list[ToolSchema] = field(default_factory=list)  # Those that the prompt offers.
