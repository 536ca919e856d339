"""One SGLang server, as its HTTP API."""

import asyncio
import base64
import json
import math
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from jaxrl.samplers.types import EpisodeFailed, Sampling
from jaxrl_sglang import ADMIN_KEY_VARIABLE, PROTOCOL, VERSION_PREFIX


class ServerFault(Exception):
    """The server cannot be relied on until it has joined again. `status` is 0 if it gave no answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Unsuitable(ServerFault):
    """The server works, but not for this run."""


@dataclass(frozen=True)
class Request:
    """What one call of /generate asks for."""

    tokens: list[int]  # the prompt, and any of the response so far
    sampling: Sampling
    stop_tokens: tuple[int, ...]
    routes_from: int | None = None  # the first position whose routes are wanted
    ignore_eos: bool = False  # not even the model's own stop token ends it
    key: tuple[int, ...] = ()  # of `Sampler.generate`; `jaxrl serve` draws by it, and SGLang ignores it


@dataclass(frozen=True)
class Reply:
    """What one call of /generate returns."""

    tokens: list[int]
    logprobs: list[float]
    routes: bytes
    version: str  # of the weights

    def read_routes(self, shape: tuple[int, ...]) -> np.ndarray | None:
        """Returns the chosen experts in this shape, or None if the bytes do not fit it.

        SGLang sends four bytes for each, and the plugin can send fewer.
        """
        width, rest = divmod(len(self.routes), math.prod(shape))
        return np.frombuffer(self.routes, f"<u{width}").reshape(shape) if width in (1, 2, 4) and not rest else None


def open_session() -> aiohttp.ClientSession:
    """Opens an HTTP session. Each request has its own connection, so none meets one that a server has just closed."""
    key = os.environ.get(ADMIN_KEY_VARIABLE, "").strip()
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {key}"} if key else None,
        timeout=aiohttp.ClientTimeout(),
    )


class Server:
    """Calls the routes of the server at `url`. A call that fails, or runs past `timeout`, raises `ServerFault`."""

    def __init__(self, url: str, session: aiohttp.ClientSession, timeout: float) -> None:
        self.url = url
        self._session = session
        self._timeout = timeout

    async def boot(self, timeout: float) -> str:
        """Checks that the server is ready, and returns a token that changes when it restarts."""
        try:
            state = await self._call("jaxrl/state", timeout=timeout)
        except ServerFault as fault:
            if fault.status == 404:
                raise Unsuitable("it does not have jaxrl's plugin; docs/sglang.md says how to install it") from None
            raise
        with _parsing_answer("/jaxrl/state"):
            if state["protocol"] != PROTOCOL:
                raise Unsuitable("its plugin is from another release of jaxrl; run `jaxrl install-sglang` there again")
            if not state["ready"]:
                raise ServerFault("it is not ready")
            return state["boot"]

    async def describe(self, store: str) -> dict[str, Any]:
        """Returns the server's model and settings, and what it sees of the weight store."""
        return await self._call("jaxrl/describe", {"store": store})

    async def unpause(self) -> None:
        await self._call("continue_generation", {"torch_empty_cache": False})
        await self._call("freeze_gc", {})  # SGLang asks this of itself at the start, but without our admin key

    async def abort_all(self) -> None:
        """Aborts every request. Each returns what it has so far."""
        await self._call("abort_request", {"abort_all": True})

    async def empty(self) -> None:
        """Returns when the server holds no request, whoever sent it. Only an idle one will flush its cache."""
        deadline = time.monotonic() + self._timeout
        while True:
            await self.abort_all()
            try:
                return await self._call("flush_cache?timeout=0.5", {})
            except ServerFault as fault:
                if fault.status != 400 or time.monotonic() > deadline:
                    raise

    async def load(self, store: str, version: str) -> None:
        path = f"{VERSION_PREFIX}{store}/{version}"
        await self._call(
            "update_weights_from_disk", {"model_path": path, "load_format": "auto", "weight_version": version}
        )

    async def set_memory(self, *, released: bool) -> None:
        await self._call(f"{'release' if released else 'resume'}_memory_occupation", {})

    async def generate(self, request: Request) -> Reply:
        sampling = request.sampling
        request_id = uuid.uuid4().hex
        body: dict[str, object] = {
            "rid": request_id,
            "input_ids": request.tokens,
            "return_logprob": True,
            "jaxrl_arrays": True,  # which `jaxrl serve` then sends, and SGLang ignores
            "sampling_params": {
                "max_new_tokens": sampling.max_new_tokens,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "stop_token_ids": request.stop_tokens,
                "ignore_eos": request.ignore_eos,
            },
        }
        if request.key:
            body["jaxrl_key"] = [int(part) for part in request.key]
        if request.routes_from is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": request.routes_from}
        try:
            answer = await self._call("generate", body)
        except asyncio.CancelledError:
            with suppress(ServerFault):
                await self._call("abort_request", {"rid": request_id}, timeout=1)
            raise
        except ServerFault as fault:
            if fault.status == 400:  # the request's fault, so no other server would do better
                raise EpisodeFailed(f"{self.url}: {fault}") from None
            raise
        with _parsing_answer("/generate"):
            meta = answer["meta_info"]
            tokens, logprobs = _sampled(answer)
            if not np.isfinite(logprobs).all():
                raise ServerFault("its log-probabilities are not numbers")
            routes = base64.b64decode(meta.get("routed_experts") or "")
            return Reply(tokens, logprobs.tolist(), routes, meta["weight_version"])

    async def _call(self, route: str, body: dict[str, object] | None = None, timeout: float | None = None) -> Any:
        """Posts `body`, or with none makes a GET request. Returns the answer's JSON, if it is that."""
        timeout = timeout or self._timeout
        name = "/" + route.partition("?")[0]
        try:
            async with (
                asyncio.timeout(timeout),
                self._session.request(
                    "GET" if body is None else "POST", f"{self.url}/{route}", json=body, allow_redirects=False
                ) as response,
            ):
                content = await response.read()
                is_json = response.content_type == "application/json"
        except TimeoutError:
            raise ServerFault(f"{name} gave no answer in {timeout:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServerFault(f"{name} failed: {error}") from None
        if response.status in (401, 403):
            raise Unsuitable(f"it refuses {name} without its admin key; set {ADMIN_KEY_VARIABLE} to that")
        if response.status != 200:
            raise ServerFault(
                f"{name} answered {response.status}: {content[:400].decode(errors='replace')}", response.status
            )
        with _parsing_answer(name):
            return json.loads(content) if is_json else None


def _sampled(answer: dict[str, Any]) -> tuple[list[int], np.ndarray]:
    """The tokens in an answer of /generate, and their log-probabilities. One that is null becomes NaN."""
    if arrays := answer.get("jaxrl_arrays"):
        tokens = np.frombuffer(base64.b64decode(arrays["tokens"]), "<i4")
        return tokens.tolist(), np.frombuffer(base64.b64decode(arrays["logprobs"]), "<f4")
    entries = answer["meta_info"].get("output_token_logprobs") or []
    return [entry[1] for entry in entries], np.array([entry[0] for entry in entries], float)


@contextmanager
def _parsing_answer(route: str) -> Iterator[None]:
    """Turns an error in reading an answer into the server's fault."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ServerFault(f"{route} did not answer as SGLang does") from None
