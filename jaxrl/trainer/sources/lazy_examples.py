"""Rows of a source that are tokenised only when they are asked for, off the event loop."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxrl.data.supervised.examples import ExampleMaker
from jaxrl.data.supervised.store import Demonstrations
from jaxrl.data.supervised.types import Example


@dataclass(frozen=True)
class LazyExamples:
    source: Demonstrations
    positions: Int[np.ndarray, " rows"]  # in the source, of the rows that belong to this set
    maker: ExampleMaker
    thread: Executor

    def __len__(self) -> int:
        return len(self.positions)

    def start(self, rows: Sequence[int]) -> Future[list[Example]]:
        """Starts to tokenise these of the set's rows."""
        return self.thread.submit(self.maker.make, self.source, self.positions.take(rows).tolist())
