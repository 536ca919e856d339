"""The one server of a run's chats. It hands each request to the episode whose key it has, on the episodes' loop."""

import asyncio
import inspect
import secrets
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from jaxrl.errors import UserError
from jaxrl.rollout.endpoint.protocol import ApiError, ChatRequest, Completion
from jaxrl.rollout.endpoint.routes import Backend, ShowDraft, make_app
from jaxrl.rollout.endpoint.server import LoopbackServer

Answer = Callable[[ChatRequest], Awaitable[Completion]]  # which raises `ApiError` to refuse

MODEL_NAME = "policy"

_POLL_SECONDS = 1.0
# How long one task may hold the loop while a request waits. If it is the task that opened the request's chat, it is
# almost surely waiting for the answer. Any other may just be slow.
_SECONDS_FOR_OWN_TASK = 5.0
_SECONDS_FOR_ANY_TASK = 60.0

_gateways: dict[asyncio.AbstractEventLoop, "Gateway"] = {}


def gateway() -> "Gateway":
    """The running loop's gateway. It starts with the first chat, and ends when the loop's tasks are cancelled."""
    loop = asyncio.get_running_loop()
    if loop not in _gateways:
        _gateways[loop] = Gateway(loop)
    return _gateways[loop]


class Gateway:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.deadlock: UserError | None = None  # once a client has blocked the loop
        self._loop = loop
        self._loop_thread = threading.get_ident()
        self._backends: dict[str, Backend] = {}
        self._server = LoopbackServer(make_app(self._backends.get, MODEL_NAME))
        self.base_url = f"{self._server.url}/v1"
        self._lifetime = loop.create_task(asyncio.Event().wait())
        self._lifetime.add_done_callback(self._close)

    def add(self, backend: Answer) -> str:
        """Returns a new key, whose requests `backend` answers on the episodes' loop."""
        key = f"jaxrl-{secrets.token_hex(16)}"
        self._backends[key] = partial(self._forward, backend, asyncio.current_task())
        return key

    def remove(self, key: str) -> None:
        del self._backends[key]

    def _close(self, _: object) -> None:
        del _gateways[self._loop]
        self._server.close()

    async def _forward(
        self, backend: Answer, opener: asyncio.Task | None, request: ChatRequest, _: ShowDraft | None
    ) -> Completion:
        """Runs in the server's thread."""
        taken = threading.Event()

        async def answer() -> Completion:
            taken.set()
            return await backend(request)

        result = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(answer(), self._loop))
        try:
            await self._refuse_deadlock(taken, result, opener)
            await asyncio.wait([result])
        finally:
            result.cancel()
        if result.cancelled():
            raise ApiError("The episode has ended.", code="episode_ended")
        return result.result()

    async def _refuse_deadlock(
        self, taken: threading.Event, result: asyncio.Future, opener: asyncio.Task | None
    ) -> None:
        """Waits until the loop has taken the request. A client that blocks the loop would wait for ever."""
        holder = asyncio.current_task(self._loop)
        held_since = time.monotonic()
        while not self.deadlock:
            await asyncio.wait([result], timeout=_POLL_SECONDS)
            if taken.is_set() or result.done():
                return
            running = asyncio.current_task(self._loop)
            if running is None or running is not holder:
                holder = running
                held_since = time.monotonic()
            elif time.monotonic() - held_since > (_SECONDS_FOR_OWN_TASK if holder is opener else _SECONDS_FOR_ANY_TASK):
                self.deadlock = self.deadlock or UserError(
                    f"An episode blocks the event loop{self._blocking_line()}, so its chat cannot be answered. "
                    "Give blocking clients and subprocess.run to asyncio.to_thread."
                )
        raise ApiError(str(self.deadlock), code="event_loop_blocked")

    def _blocking_line(self) -> str:
        """Where the innermost coroutine on the loop's stack makes its call."""
        for frame, line in traceback.walk_stack(sys._current_frames()[self._loop_thread]):
            if frame.f_code.co_flags & inspect.CO_COROUTINE:
                return f" ({Path(frame.f_code.co_filename).name}, line {line})"
        return ""
