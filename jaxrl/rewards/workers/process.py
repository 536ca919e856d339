"""One worker process, as the trainer sees it."""

import asyncio
import itertools
import os
import signal
import socket
import sys
from asyncio.subprocess import DEVNULL, Process
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from jaxrl.data.text import Decoder
from jaxrl.rewards.encoded import EncodedResponse
from jaxrl.rewards.types import Scored
from jaxrl.rewards.workers.messages import Call, Cancel, Load, Loaded, Reply, receive, send

_SECONDS_TO_EXIT = 2  # in which the reward's files are flushed and its `atexit` functions run


class WorkerDied(Exception):
    """The process ended before it replied. The message says how, as in "exited with status 0"."""


class WorkerProcess:
    """Starts at once, in the background. Use it from one event loop, whose thread it does not outlive."""

    def __init__(self) -> None:
        self._requests = itertools.count()
        self._replies: dict[int, asyncio.Future[Reply]] = {}
        self._loader: bytes | None = None
        self._loaded: asyncio.Task[Reply] | None = None
        self._decoders: list[Decoder] = []  # that the worker has been sent
        self._process: Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._started = asyncio.Event()
        self._is_killed = False
        self._life = asyncio.create_task(self._run())

    @property
    def is_alive(self) -> bool:
        return not self._is_killed and not self._life.done()

    @property
    def has_ended(self) -> bool:
        return self._life.done()

    async def load(self, loader: bytes) -> Loaded:
        """Has the worker load a reward, unless that is the one that it has. Raises UserError if it cannot."""
        if not self._loaded or loader != self._loader:
            self._loader = loader
            self._loaded = asyncio.create_task(
                self._request(Load(next(self._requests), loader, sys.path, dict(os.environ)))
            )
        return cast(Loaded, _result_of(await asyncio.shield(self._loaded)))

    async def call(
        self, response: bytes, encoded: Sequence[EncodedResponse], timeout: float, cancelled: asyncio.Future[None]
    ) -> Scored:
        """Returns or raises what `FunctionRunner.call` does in the worker. `cancelled` cancels an `async` call.

        `encoded` are the responses that were pickled without their text. They get it from the worker.
        """
        request = next(self._requests)
        cancelled.add_done_callback(lambda _: self._send(Cancel(request)))
        new_decoders = list(dict.fromkeys(each.decoder for each in encoded if each.decoder not in self._decoders))
        self._decoders += new_decoders
        encodings = [(self._decoders.index(each.decoder), each.encoding) for each in encoded]
        reply = await self._request(Call(request, response, timeout, encodings, new_decoders))
        for each, text in zip(encoded, reply.texts, strict=False):  # A cancelled call has none.
            each.take_text(text)
        return cast(Scored, _result_of(reply))

    def kill(self) -> None:
        """Kills the worker, and the processes that the reward has started."""
        self._is_killed = True
        if self._process and not self._life.done():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def close(self) -> None:
        await self._started.wait()
        if self._writer:
            self._writer.close()
        await asyncio.wait([self._life], timeout=_SECONDS_TO_EXIT)
        self.kill()
        await self._life

    def _send(self, message: Load | Call | Cancel) -> None:
        if self._writer:
            send(self._writer, message)

    async def _request(self, message: Load | Call) -> Reply:
        await self._started.wait()
        waiting = asyncio.get_running_loop().create_future()
        self._replies[message.request] = waiting
        try:
            self._send(message)
            await asyncio.wait([waiting, self._life], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._replies[message.request]
        if not waiting.done():
            raise WorkerDied(self._life.result())
        return waiting.result()

    async def _run(self) -> str:
        """Starts the process, and takes its replies until it ends. Returns how it did."""
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                self._process = await _spawn(theirs)
            reader, self._writer = await asyncio.open_connection(sock=ours)
        except OSError as error:
            ours.close()
            return f"could not start: {error}"
        finally:
            self._started.set()
        if self._is_killed:
            self.kill()
        listening = asyncio.create_task(self._take_replies(reader))
        status = await self._process.wait()
        self.kill()  # what it leaves behind
        await asyncio.wait([listening], timeout=0.1)  # Its last replies may be unread.
        listening.cancel()
        self._writer.close()
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    async def _take_replies(self, reader: asyncio.StreamReader) -> None:
        while isinstance(reply := await receive(reader), Reply):
            waiting = self._replies.get(reply.request)
            if waiting and not waiting.done():
                waiting.set_result(reply)


def _result_of(reply: Reply) -> object:
    if reply.error:
        raise reply.error
    return reply.result


async def _spawn(connection: socket.socket) -> Process:
    """Starts a new interpreter: a fork of JAX's process is unsafe, and multiprocessing would run the user's script."""
    package_root = str(Path(__file__).absolute().parents[3])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), package_root])),
        "PYTHONHASHSEED": "0",  # so that sets, such as SymPy's, have one order in every worker and every run
    }
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-u", "-X", "faulthandler"),  # With that, a crash prints the line at fault.
        *("-m", "jaxrl.rewards.workers.child", str(connection.fileno())),
        stdin=DEVNULL,
        pass_fds=[connection.fileno()],
        env=environment,
        start_new_session=True,  # It gets no Ctrl-C, and can be killed with all that it starts.
    )
