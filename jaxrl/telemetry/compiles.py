"""Counts compilations, including those that the persistent cache answers."""

from typing import Any

import jax

_total = 0


def _count(event: str, duration_secs: float, **_: Any) -> None:
    global _total
    _total += event == "/jax/core/compile/backend_compile_duration"


jax.monitoring.register_event_duration_secs_listener(_count)


class CompileCounter:
    def __init__(self) -> None:
        self._seen = _total

    def take(self) -> int:
        """Compilations since the last call."""
        new, self._seen = _total - self._seen, _total
        return new
