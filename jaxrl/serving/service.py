"""The sampler as a server's routes share it. Requests wait while the weights change."""

import asyncio
import itertools
import logging
import time

from jaxrl.hosts.remote import Remote
from jaxrl.rollout.endpoint.protocol import ApiError
from jaxrl.samplers.embedded.sampler import EmbeddedSampler, Pending
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.types import Sequence
from jaxrl.serving.worker import ServingWorker
from jaxrl_sglang.store import StoreError

log = logging.getLogger("jaxrl")


class Service:
    def __init__(self, worker: Remote[ServingWorker], spec: SamplerSpec) -> None:
        self.spec = spec
        self.sampler = EmbeddedSampler(worker.part(ServingWorker.engine), spec)
        self.version = "default"  # the weights' name in the store; SGLang calls its first ones this too
        self._worker = worker
        self._loads = itertools.count()
        self._loading = asyncio.Lock()
        self._has_weights = asyncio.Event()
        self._is_closing = False
        self._failed_load: Exception | None = None

    @property
    def failure(self) -> Exception | None:
        """Why the devices cannot go on, if they cannot."""
        return self.sampler.failure or self._failed_load

    async def open(self) -> None:
        """Puts the worker's next weights on the devices, and lets requests through. The first call compiles."""
        await self.sampler.publish(next(self._loads))
        self._has_weights.set()

    async def close(self) -> None:
        """Ends every request with what it has sampled, and refuses new ones."""
        self._is_closing = True
        self._has_weights.set()
        await self.sampler.abort_all()

    async def until_ready(self) -> None:
        """Returns when the sampler takes requests. Start one before any other `await`."""
        while not self._has_weights.is_set():
            await self._has_weights.wait()
        if self._is_closing:
            raise ApiError("The server is stopping.", code="server_stopping", status=503)
        if self.failure:
            raise _sampler_failed(self.failure)

    async def result_of(self, pending: Pending) -> Sequence:
        try:
            return await pending.result
        except Exception as error:
            raise _sampler_failed(error) from None

    async def load(self, store: str, version: str) -> None:
        """Changes to a version from the store, or raises `StoreError` and keeps the weights that it has.

        It goes on if its caller leaves, since the hosts must all end up with the same weights.
        """
        await asyncio.shield(self._load(store, version))

    async def _load(self, store: str, version: str) -> None:
        async with self._loading:
            started = time.monotonic()
            if cause := max(await self._worker.gather(ServingWorker.read_version, store, version)):
                raise StoreError(cause)
            self._has_weights.clear()
            try:
                await self.sampler.abort_all()
                await self.sampler.release()  # The new weights pass through the cache's room.
                self.version = version
                await self.open()
            except Exception as error:
                self._failed_load = error
                raise _sampler_failed(error) from None
            log.info("Loaded version %s in %.2f s.", version, time.monotonic() - started)


def _sampler_failed(error: Exception) -> ApiError:
    return ApiError(f"The sampler failed: {error}", status=500)
