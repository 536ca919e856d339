"""What the trainer and a worker say to each other over their socket pair. Each request gets one `Reply`."""

import asyncio
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxrl.data.text import Decoder
from jaxrl.rewards.encoded import Encoding

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Load:
    """Sets the reward that later calls run. The reply is a `Loaded`."""

    request: int
    loader: bytes  # a pickled function that returns a `Reward`
    import_path: list[str]
    environment: dict[str, str]  # the trainer's, for the programs that the reward runs


@dataclass(frozen=True)
class Loaded:
    state: list[str]  # the variables that the reward's calls may share
    files: set[Path]  # of the user's that the worker has imported
    constants: set[str]  # the names of the numbers and the like that the reward reads


@dataclass(frozen=True)
class Call:
    """The reply is a `Score`, or a list for a list of responses."""

    request: int
    response: bytes  # pickled apart, so that a row that cannot be unpickled fails only its own call
    timeout: float
    # If the responses have no text yet, each one's tokens, with the number of its decoder.
    encodings: Sequence[tuple[int, Encoding]] = ()
    new_decoders: Sequence[Decoder] = ()  # They are numbered in the order that a worker gets them.


class HasToolCalls(Exception):
    """The reply to a `Call` whose messages the worker cannot make. The reward has not been called."""


@dataclass(frozen=True)
class Cancel:
    request: int


@dataclass(frozen=True)
class Reply:
    request: int
    result: object = None
    error: BaseException | None = None
    texts: Sequence[str] = ()  # of a call's `encodings`


def send(writer: asyncio.StreamWriter, message: Load | Call | Cancel | Reply) -> None:
    """Never waits, since the other end may be frozen."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    if not writer.is_closing():
        writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)


async def receive(reader: asyncio.StreamReader) -> Load | Call | Cancel | Reply | None:
    """Returns None once the other end has gone."""
    try:
        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
