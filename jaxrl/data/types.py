"""What passes between the data layer and the rest of the trainer."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Problem:
    index: int  # Row number in the source, from 0.
    tokens: np.ndarray  # The rendered prompt: int32, at least one token.
    answer: str
    row: dict[str, Any]  # The whole source row.
