"""How an error in the user's code ends an episode."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from jaxrl.config.values import FunctionSpec
from jaxrl.errors import Stopped, UserError
from jaxrl.samplers.types import EpisodeFailed, SamplerFailed
from jaxrl.user_code import describe_error


@contextmanager
def failing_the_episode(origin: FunctionSpec) -> Iterator[None]:
    """Raises an error in the block as `EpisodeFailed`, which costs one group, with its line in the file of `origin`.

    Cancellation, and the errors that end a run, pass through.
    """
    from jax.errors import JaxRuntimeError  # Here, because loading a config imports this file.

    try:
        yield
    except (EpisodeFailed, Stopped, UserError, SamplerFailed, JaxRuntimeError):
        raise
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise EpisodeFailed(describe_error(error, origin)) from None  # Something that it awaited was cancelled.
    except (Exception, SystemExit) as error:  # `sys.exit(0)` must not pass for the end of training.
        raise EpisodeFailed(describe_error(error, origin)) from None
