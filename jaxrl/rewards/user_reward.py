"""Starts a user's reward where it is safest, without changing what it computes.

It keeps no state                            a worker for each core
It is in a file, and keeps state             one worker, so that all calls share that state
Other code in this process has that state    this process, where nothing can kill it
"""

import inspect
import logging
import pickle
from collections.abc import Callable, Collection, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jaxrl.config import RewardConfig
from jaxrl.config.values import FunctionSpec, function_name
from jaxrl.errors import UserError
from jaxrl.rewards.encoded import decoded, still_encoded
from jaxrl.rewards.function_runner import LocalRunner
from jaxrl.rewards.state import Inspection, imported_user_files, inspect_reward, names_assigned_in
from jaxrl.rewards.types import Reward, Runner, Scored, Subject
from jaxrl.rewards.workers.messages import HasToolCalls, Loaded
from jaxrl.rewards.workers.pickling import pickle_for_worker
from jaxrl.rewards.workers.pool import WorkerPool, count_cores
from jaxrl.rewards.workers.process import WorkerDied
from jaxrl.user_code import file_of, load_function, read_source

log = logging.getLogger("jaxrl")

# Runs a coroutine on the scorer's event loop, and returns its result.
RunOnLoop = Callable[[Coroutine[object, None, Any]], Any]


class _NeedsThisProcess(Exception):
    """The message says why."""


def start_user_reward(config: RewardConfig, run: RunOnLoop, other_files: Collection[Path] = ()) -> Runner:
    """Raises UserError if the reward cannot be loaded or called. `other_files` are those of the run's other rewards."""
    # A worker that starts days later must run the file as it is now.
    source = read_source(config.name) if isinstance(config.name, str) else None
    load = partial(_load_reward, config.name, config.args, source)
    if config.workers == 0:
        return LocalRunner(load())
    try:
        return _WorkersRunner(config, load, _start_pool(config, load, run, other_files))
    except _NeedsThisProcess as reason:
        reward = load()  # first, since a mistake in the reward is the likeliest cause
        if config.workers:
            raise UserError(f"reward.workers is {config.workers}, but {reason}. Set it to 0.") from None
        log.info(_in_this_process(config.name, reason))
        return LocalRunner(reward)


class _WorkersRunner:
    """Calls the reward in workers, until it meets something that cannot be sent to one, such as a socket in a row."""

    def __init__(self, config: RewardConfig, load: Callable[[], Reward], pool: WorkerPool) -> None:
        self._pool = pool
        self._config = config
        self._load = load
        self._local: LocalRunner | None = None

    async def call(self, response: Subject, timeout: float) -> Scored:
        try:
            if not self._local:
                return await self._call_worker(response, timeout)
        except pickle.PickleError as error:
            if not self._local:
                log.warning(_in_this_process(self._config.name, f"a worker cannot be sent its input ({error})"))
                self._local = LocalRunner(self._load())
        return await self._local.call(response, timeout)

    async def close(self) -> None:
        await self._pool.close()
        if self._local:
            await self._local.close()

    async def _call_worker(self, subject: Subject, timeout: float) -> Scored:
        if encoded := still_encoded(subject if isinstance(subject, list) else [subject]):
            blank = [response.blank for response in encoded] if isinstance(subject, list) else encoded[0].blank
            with suppress(HasToolCalls):
                return await self._pool.call(pickle_for_worker(blank), timeout, encoded)
        return await self._pool.call(pickle_for_worker(decoded(subject)), timeout)


def _start_pool(
    config: RewardConfig, load: Callable[[], Reward], run: RunOnLoop, other_files: Collection[Path]
) -> WorkerPool:
    pool = WorkerPool(_Copy(config, load).pickled, config.workers or count_cores())
    try:
        try:
            loaded = run(pool.start())
        except (UserError, pickle.PickleError) as error:
            raise _NeedsThisProcess(f"a worker cannot load it ({error})") from None
        except WorkerDied as death:
            raise UserError(f"Cannot load {function_name(config.name)}: its process {death}.") from None
        if config.workers is None:
            _refuse_shared_state(loaded, other_files)
        if config.workers is None and loaded.state:
            pool.size = 1
            log.info(
                "The reward %s has one worker, because its calls may share `%s`. If not, set reward.workers.",
                function_name(config.name),
                loaded.state[0],
            )
    except BaseException:
        run(pool.close())
        raise
    return pool


def _refuse_shared_state(loaded: Loaded, other_files: Collection[Path]) -> None:
    """Raises if the reward uses a file that other code does too, and a variable of it may change."""
    files_here = imported_user_files() | set(other_files)
    if shared := loaded.files & files_here:
        changing = loaded.state or sorted(loaded.constants & names_assigned_in(files_here))
        if changing:
            raise _NeedsThisProcess(f"`{changing[0]}` may be shared with other code that uses {min(shared).name}")


class _Copy:
    """The reward as a worker is sent it. Making one raises if it might not do what the original does."""

    def __init__(self, config: RewardConfig, load: Callable[[], Reward]) -> None:
        self._function = None if isinstance(config.name, str) else config.name
        self._arguments = {name: value for name, value in config.args.items() if not _is_setting(value)}
        self._load = load
        found = inspect_reward(self._function, self._arguments)
        if found.state and config.workers is None:
            raise _NeedsThisProcess(f"your script may share `{found.state[0]}` with it")
        try:
            self._take(found)
        except pickle.PickleError as error:
            raise _NeedsThisProcess(f"it cannot be sent to a worker ({error})") from None

    def pickled(self) -> bytes:
        """Copies the reward again if the script has assigned to a variable that it reads."""
        if any(read() is not value for read, value in self._variables):
            self._take(inspect_reward(self._function, self._arguments))
        return self._pickled

    def _take(self, found: Inspection) -> None:
        self._pickled = pickle_for_worker(self._load, by_value=found.modules)
        self._variables = [(read, read()) for read in found.variables]


def _is_setting(value: object) -> bool:
    """Whether an argument is what a flag could hold, and no empty container for the reward to fill."""
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(map(_is_setting, items))
    return value is None or isinstance(value, str | int | float)


def _in_this_process(spec: FunctionSpec, reason: object) -> str:
    return (
        f"The reward {function_name(spec)} runs in the trainer's process, because {reason}. "
        "A crash in it ends the run; see reward.workers."
    )


def _load_reward(spec: FunctionSpec, args: Mapping[str, object], source: bytes | None) -> Reward:
    function = load_function(spec, source)
    _check_signature(function, function_name(spec), args)
    return Reward(function, args, file_of(spec))


def _check_signature(function: Callable[..., object], name: str, args: Mapping[str, object]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError as error:
        if isinstance(function, partial) and error.__cause__:  # Its own arguments do not fit its function.
            raise UserError(f"Cannot call {name}: {error.__cause__}.") from None
        return  # A function that is written in C may have no signature.
    try:
        signature.bind(None, **args)
    except TypeError as error:
        raise UserError(
            f"Cannot call {name}{signature} with a response and the reward's arguments {args}: {error}."
        ) from None
