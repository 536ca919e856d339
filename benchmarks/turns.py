"""A measured function's end of taking turns. It needs only the standard library, since the peers import it."""

import json
import os
import sys

STEPS_FILE = "BENCHMARK_STEPS_FILE"  # the variable in which the harness names the file


def end_step(record: dict[str, float] | None = None) -> None:
    """Reports a finished step, and returns at this side's next turn. With no harness, it returns at once.

    Wait for any device work first. A timer of one's own must start after this returns, or it counts the other turns.
    """
    if STEPS_FILE not in os.environ:
        return
    with open(os.environ[STEPS_FILE], "a") as file:
        file.write(json.dumps(record or {}) + "\n")
    if not os.read(0, 1):
        sys.exit("The harness has gone.")
