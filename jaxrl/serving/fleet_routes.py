"""The routes that a trainer calls on an SGLang server with jaxrl's plugin, with the fields that it uses."""

import asyncio
import base64
import math
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from aiohttp import web

from jaxrl.rollout.endpoint.protocol import ApiError, Json
from jaxrl.rollout.endpoint.routes import read_json
from jaxrl.samplers.embedded.sampler import Pending
from jaxrl.samplers.types import Sequence
from jaxrl.serving.generate_request import GenerateRequest, read_generate
from jaxrl.serving.service import Service
from jaxrl_sglang import PROTOCOL, VERSION_PREFIX
from jaxrl_sglang.store import StoreError, token_seen

GENERATE_ROUTE = "/generate"

_SECONDS_TO_FLUSH = 0.5
_SECONDS_TO_HAND_BACK = 20.0  # A preemption gives 30 seconds' notice.
_QUIET_SECONDS = 1.0


class FleetRoutes:
    """`description` is the answer to /jaxrl/describe, less what it sees of the store. Aborts leave chats alone."""

    def __init__(self, service: Service, description: Mapping[str, object]) -> None:
        self._service = service
        self._description = description
        self._boot = secrets.token_hex(8)
        self._running: dict[str, Pending] = {}  # by the request's id
        self._handed_back: asyncio.Event | None = None  # once the server is stopping
        self._asked_again = 0

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/jaxrl/state", self._state),
            web.post("/jaxrl/describe", self._describe),
            web.post(GENERATE_ROUTE, self._generate),
            web.post("/abort_request", self._abort),
            web.post("/flush_cache", self._flush),
            web.post("/update_weights_from_disk", self._update_weights),
            # A trainer calls these as a server joins, to undo what this kind of server never does.
            web.post("/continue_generation", _nothing_to_do),
            web.post("/freeze_gc", _nothing_to_do),
            web.post("/resume_memory_occupation", _nothing_to_do),
        ]

    async def stop(self) -> None:
        """Closes the service, which returns each running request's tokens, and waits while the trainer reads them.

        The trainer asks again for each response that it has read. It gets no answer yet: at the first refusal, it
        would drop this server, and with it the replies that it has not read.
        """
        self._handed_back = asyncio.Event()
        seen = None if self._running else 0
        await self._service.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_HAND_BACK):
                while self._running or seen != self._asked_again:
                    seen = self._asked_again
                    await asyncio.sleep(_QUIET_SECONDS)
        self._handed_back.set()

    async def _state(self, _: web.Request) -> web.Response:
        return web.json_response({"protocol": PROTOCOL, "boot": self._boot, "ready": True})

    async def _describe(self, request: web.Request) -> web.Response:
        store = str((await _body(request)).get("store"))
        return web.json_response({**self._description, **await asyncio.to_thread(token_seen, store)})

    async def _generate(self, request: web.Request) -> web.Response:
        service = self._service
        body = await _body(request)
        asked = read_generate(body, service.spec)
        if self._handed_back:
            self._asked_again += 1
            await self._handed_back.wait()
        await service.until_ready()
        request_id = str(body.get("rid") or secrets.token_hex(8))
        if request_id in self._running:
            raise ApiError("A request with this `rid` is already running.")
        version = service.version
        pending = self._running[request_id] = service.sampler.start(
            asked.prompt, asked.sampling, asked.key, follows=asked.key[:-1], stop_tokens=asked.stop_tokens
        )
        try:
            sequence = await service.result_of(pending)
        finally:
            del self._running[request_id]
        return web.json_response(_answer(sequence, version, asked))

    async def _abort(self, request: web.Request) -> web.Response:
        body = await _body(request)
        for request_id in self._running if body.get("abort_all") else [str(body.get("rid"))]:
            if pending := self._running.get(request_id):
                self._service.sampler.abort(pending)
        return web.json_response(None)

    async def _flush(self, _: web.Request) -> web.Response:
        """A trainer asks this to learn that no request is left. New weights empty the cache themselves."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_TO_FLUSH):
                while self._running:
                    await asyncio.sleep(0.005)
        if self._running:
            raise ApiError("Requests are still running.")
        return web.json_response(None)

    async def _update_weights(self, request: web.Request) -> web.Response:
        path = str((await _body(request)).get("model_path"))
        store, _, version = path.removeprefix(VERSION_PREFIX).rpartition("/")
        try:
            if not path.startswith(VERSION_PREFIX):
                raise StoreError(f"This server loads only from a weight store: {VERSION_PREFIX}STORE/VERSION.")
            await self._service.load(store, version)
        except StoreError as error:
            return web.json_response({"success": False, "message": str(error)}, status=400)
        return web.json_response({"success": True, "message": f"Loaded {version}."})


async def _nothing_to_do(_: web.Request) -> web.Response:
    return web.json_response(None)


async def _body(request: web.Request) -> dict[str, Any]:
    # A page in a browser can post other types to loopback, without asking first.
    body = await read_json(request) if request.content_type == "application/json" else None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object, of the type application/json.")
    return body


def _answer(sequence: Sequence, version: str, asked: GenerateRequest) -> Json:
    meta: Json = {"finish_reason": {"type": sequence.finish_reason}, "weight_version": version}
    if asked.routes_from is not None and sequence.routes is not None:
        meta["routed_experts"] = _base64(sequence.routes[asked.routes_from :])
    if asked.takes_arrays:  # Lists take milliseconds for each response, and a sync ends thousands at once.
        arrays = {
            "tokens": _base64(sequence.response.astype("<i4")),
            "logprobs": _base64(sequence.logprobs.astype("<f4")),
        }
        return {"jaxrl_arrays": arrays, "meta_info": meta}
    tokens = sequence.response.tolist()
    logprobs = [value if math.isfinite(value) else None for value in sequence.logprobs.tolist()]
    meta["output_token_logprobs"] = [(logprob, token, None) for logprob, token in zip(logprobs, tokens, strict=True)]
    return {"output_ids": tokens, "meta_info": meta}


def _base64(values: np.ndarray) -> str:
    return base64.b64encode(values.tobytes()).decode()
