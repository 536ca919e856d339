"""Keeps loaded problems on disk, and fingerprints them."""

import hashlib
import mmap
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from typing import overload

import numpy as np

from jaxrl.data.repeats import PromptIndex
from jaxrl.data.types import Problem


class Problems(Sequence[Problem]):
    """Problems in a memory-mapped temporary file, so that a row costs a few integers of memory.

    `fingerprint` is a hash of the prompts' tokens and the labels, in order. It is the same in every process and for
    every kind of source, and a resumed run compares it with the checkpoint's.
    """

    def __init__(self, problems: Iterable[Problem], prompts: PromptIndex) -> None:
        self.prompts = prompts
        self.longest_prompt = 0
        self.dropped = 0  # The number of rows whose prompt was too long.
        self._offsets = array("q", [0])  # where each record starts, and where the last one ends
        digest = hashlib.sha256()
        with tempfile.TemporaryFile() as file:
            for problem in problems:
                self.longest_prompt = max(self.longest_prompt, len(problem.tokens))
                tokens = problem.tokens.astype("<i4").tobytes()
                digest.update(f"{len(tokens)} {problem.answer!a}".encode() + tokens)
                record = (problem.index, tokens, problem.answer, problem.row, problem.messages, problem.tools)
                size = file.write(pickle.dumps(record))
                self._offsets.append(self._offsets[-1] + size)
            file.flush()
            # The mapping outlives the file. An empty file cannot be mapped.
            self._records = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if len(self) else b""
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, position: int) -> Problem: ...
    @overload
    def __getitem__(self, position: slice) -> list[Problem]: ...
    def __getitem__(self, position: int | slice) -> Problem | list[Problem]:
        chosen = range(len(self))[position]  # A range handles negative positions, slices and IndexError.
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        record = self._records[self._offsets[chosen] : self._offsets[chosen + 1]]
        index, tokens, answer, row, messages, tools = pickle.loads(record)
        return Problem(index, np.frombuffer(tokens, "<i4").astype(np.int32), answer, row, messages, tools=tools)
