"""A typed handle on an object that every host has its own copy of."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

Target = TypeVar("Target")
Part = TypeVar("Part")
Argument = TypeVar("Argument")
Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")


# Methods that each return the next object, from a host's worker to the target of a command.
_Path = tuple[Callable[..., object], ...]


@dataclass(frozen=True)
class Command:
    """A method call that can be sent to another host. Methods travel by their qualified names."""

    path: _Path
    method: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def run(self, worker: object) -> object:
        target = worker
        for part_of in self.path:
            target = part_of(target)
        return self.method(target, *self.args, **self.kwargs)


@dataclass(frozen=True)
class Remote(Generic[Target]):
    """Runs a method of `Target` on all hosts at once, as in `await worker.call(Worker.save, step, record)`."""

    host_count: int
    # A result has the type that its command's method returns.
    _broadcast: Callable[[Command], Awaitable[Any]]
    _scatter: Callable[[Sequence[Command]], Awaitable[list[Any]]]
    _path: _Path = ()

    @staticmethod
    def local(target: Part) -> "Remote[Part]":
        """A handle for a program with one host, whose commands run in the caller's thread."""

        async def broadcast(command: Command) -> object:
            return command.run(target)

        async def scatter(commands: Sequence[Command]) -> list[object]:
            return [command.run(target) for command in commands]

        return Remote(1, broadcast, scatter)

    def part(self, part_of: Callable[[Target], Part]) -> "Remote[Part]":
        """A handle on the object that the method `part_of` returns on each host."""
        return Remote(self.host_count, self._broadcast, self._scatter, (*self._path, part_of))

    async def call(
        self,
        method: Callable[Concatenate[Target, Parameters], Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        """Gives every host the same arguments, and returns host 0's result."""
        return await self._broadcast(Command(self._path, method, args, kwargs))

    async def gather(
        self,
        method: Callable[Concatenate[Target, Parameters], Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> list[Result]:
        """Gives every host the same arguments, and returns every host's result."""
        return await self._scatter([Command(self._path, method, args, kwargs)] * self.host_count)

    async def scatter(
        self, method: Callable[[Target, Argument], Result], arguments: Sequence[Argument]
    ) -> list[Result]:
        """Gives each host its own argument, and returns every host's result."""
        return await self._scatter([Command(self._path, method, (argument,), {}) for argument in arguments])
