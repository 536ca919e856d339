"""Serves an application on loopback, from a thread of its own."""

import asyncio
import socket
import threading
from concurrent.futures import Future

from aiohttp import web

from jaxrl.files import raise_open_file_limit

BACKLOG = 4096  # A step's episodes all connect at once.
_SECONDS_TO_CLOSE = 0.1


class LoopbackServer:
    """Takes connections as soon as it is made, on a free port, and answers even while the caller's loop is blocked."""

    def __init__(self, app: web.Application) -> None:
        raise_open_file_limit()  # A client in this process holds two sockets.
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=BACKLOG)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self._closing: Future[None] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(app)), name="jaxrl-chat", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set_result(None)
        self._thread.join()

    async def _serve(self, app: web.Application) -> None:
        # A request is cancelled when its client leaves.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_SECONDS_TO_CLOSE)
        with self._socket:
            await runner.setup()
            try:
                await web.SockSite(runner, self._socket, backlog=BACKLOG).start()
                await asyncio.wrap_future(self._closing)
            finally:
                await runner.cleanup()
