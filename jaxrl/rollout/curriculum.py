"""Each problem's pass rate, and how likely that makes it to be drawn."""

import base64
import zlib

import numpy as np

from jaxrl.config import CurriculumConfig

_WEIGHT_OF_NEWEST = 0.5  # The policy changes, so older groups count for less and less.
_STORED_TYPE = np.dtype("<f2")


class PassRates:
    """The share of correct responses to each of a task's problems, by position. NaN for one that has had none."""

    def __init__(self, problems: int, config: CurriculumConfig, saved: str = "") -> None:
        self._config = config
        self.rates = np.full(problems, np.nan, _STORED_TYPE)
        if saved:
            self.rates[:] = np.frombuffer(zlib.decompress(base64.b64decode(saved)), _STORED_TYPE)

    def add(self, position: int, share_correct: float) -> None:
        before = float(self.rates[position])
        is_first = np.isnan(before)
        self.rates[position] = share_correct if is_first else before + _WEIGHT_OF_NEWEST * (share_correct - before)

    def chance(self, position: int) -> float:
        """That a problem is drawn when its turn comes."""
        config = self._config
        if config.enabled and self._is_solved(self.rates[position]):
            return config.draw_solved
        if config.enabled and self._is_failed(self.rates[position]):
            return config.draw_failed
        return 1.0

    def count_solved(self) -> int:
        return int(self._is_solved(self.rates).sum())

    def count_failed(self) -> int:
        return int(self._is_failed(self.rates).sum())

    def saved(self) -> str:
        """The rates as text, for a checkpoint's record. A problem that has not been drawn takes next to no room."""
        return base64.b64encode(zlib.compress(self.rates.tobytes(), level=1)).decode()

    def _is_solved(self, rates: np.ndarray) -> np.ndarray:
        return rates >= 1 - self._config.margin

    def _is_failed(self, rates: np.ndarray) -> np.ndarray:
        return rates <= self._config.margin
