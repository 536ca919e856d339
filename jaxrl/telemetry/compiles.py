"""Counts compilations, including those that the persistent cache answers."""

import jax

_total = 0


def _count(event: str, duration_secs: float, **_: object) -> None:
    global _total
    if event == "/jax/core/compile/backend_compile_duration":
        _total += 1


jax.monitoring.register_event_duration_secs_listener(_count)


class CompileCounter:
    def __init__(self) -> None:
        self._seen = _total

    def take(self) -> int:
        """Returns the number of compilations since the last call."""
        before = self._seen
        self._seen = _total
        return self._seen - before
