"""The program that a worker runs. Its argument is the file descriptor of its socket."""

import asyncio
import ctypes
import inspect
import os
import pickle
import signal
import socket
import subprocess
import sys
from dataclasses import replace

from jaxrl.data.text import Decoder
from jaxrl.errors import UserError
from jaxrl.rewards.encoded import Encoding, filled
from jaxrl.rewards.function_runner import FunctionRunner
from jaxrl.rewards.state import imported_user_files, inspect_reward
from jaxrl.rewards.types import Reward, Subject
from jaxrl.rewards.workers.messages import Call, Cancel, HasToolCalls, Load, Loaded, Reply, receive, send
from jaxrl.user_code import describe_error

_PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux":
        # Stuck inside one huge multiplication, Python would never see the socket close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _end_group_with_this_process()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    # Not `asyncio.run`, since the reward's file may use that itself as it loads, which it does between turns.
    loop = asyncio.new_event_loop()
    server = _Server(*loop.run_until_complete(asyncio.open_connection(sock=connection)))
    while load := loop.run_until_complete(server.serve_calls()):
        server.load(load)


def _end_group_with_this_process() -> None:
    """Leaves a shell that kills whatever the reward has started, as soon as this process ends in any way."""
    read_end, write_end = os.pipe()
    subprocess.Popen(["/bin/sh", "-c", "read line; kill -9 0"], stdin=read_end, stdout=subprocess.DEVNULL)
    os.close(read_end)
    # A forked child must not keep the pipe open. Closing it there would close another file in that child's own forks.
    os.register_at_fork(after_in_child=lambda: os.dup2(0, write_end, inheritable=False))


class _Server:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._runner = FunctionRunner()
        self._reward: Reward | None = None
        self._decoders: list[Decoder] = []
        self._calls: dict[int, asyncio.Task[None]] = {}

    async def serve_calls(self) -> Load | None:
        """Runs calls, several at once, until a `Load` comes or the trainer closes the socket."""
        while message := await receive(self._reader):
            match message:
                case Load():
                    return message
                case Call(request):
                    self._decoders += message.new_decoders
                    self._calls[request] = asyncio.create_task(self._call(message))
                case Cancel(request) if request in self._calls and self._is_async():
                    self._calls.pop(request).cancel()
                    send(self._writer, Reply(request, error=RuntimeError("cancelled")))
        for call in self._calls.values():
            call.cancel()
        await asyncio.gather(*self._calls.values(), return_exceptions=True)
        return None

    def load(self, message: Load) -> None:
        sys.path[:] = message.import_path
        os.environ.clear()
        os.environ.update(message.environment, JAX_PLATFORMS="cpu")  # The accelerators are the trainer's.
        try:
            reward: Reward = pickle.loads(message.loader)()
            found = inspect_reward(reward.function, {})
            reply = Reply(message.request, Loaded(found.state, imported_user_files(), found.constants))
            self._reward = reward
        except UserError as error:
            reply = Reply(message.request, error=error)
        except Exception as error:
            reply = Reply(message.request, error=UserError(describe_error(error, None)))
        send(self._writer, reply)

    def _is_async(self) -> bool:
        """A plain function cannot be cancelled. Its call goes on, so that the trainer sees whether it hangs."""
        return self._reward is not None and inspect.iscoroutinefunction(self._reward.function)

    async def _call(self, call: Call) -> None:
        assert self._reward
        texts = [self._decoders[number](each.ids[: each.text_ids]) for number, each in call.encodings]
        try:
            response = pickle.loads(call.response)
        except Exception as error:
            reply = Reply(call.request, error=pickle.UnpicklingError(describe_error(error, None)))
        else:
            try:
                if texts:
                    response = self._with_texts(response, [encoding for _, encoding in call.encodings], texts)
                reply = Reply(call.request, await self._runner.call(self._reward, response, call.timeout))
            except Exception as error:
                reply = Reply(call.request, error=error)
        del self._calls[call.request]
        send(self._writer, replace(reply, texts=texts))

    def _with_texts(self, subject: Subject, encodings: list[Encoding], texts: list[str]) -> Subject:
        assert self._reward
        responses = []
        blanks = subject if isinstance(subject, list) else [subject]
        for blank, encoding, text in zip(blanks, encodings, texts, strict=True):
            if self._reward.reads_only_text:
                responses.append(replace(blank, text=text))
            elif encoding.call_mark and encoding.call_mark in text:
                raise HasToolCalls
            else:
                responses.append(filled(blank, encoding, text))
        return responses if isinstance(subject, list) else responses[0]


if __name__ == "__main__":
    main()
