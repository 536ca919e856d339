"""The errors that commands print without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can put right. The message names the cause and, where there is one, the setting."""


class Stopped(Exception):
    """A run ends early, with its last whole step saved."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class StoppedWhenFinished(Stopped):
    """A stop signal came too late to cut the run short. It is raised so that a script does not start its next run."""


@contextmanager
def naming(entry: str) -> Iterator[None]:
    """Starts the message of any UserError with `entry`, the task, the set or the row that it is about."""
    try:
        yield
    except UserError as error:
        if not entry or str(error).startswith(entry):
            raise
        raise UserError(f"{entry}: {error}") from None
