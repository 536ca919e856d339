"""The routes under /v1, as an aiohttp application."""

import json
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxrl.rollout.endpoint import protocol
from jaxrl.rollout.endpoint.protocol import ApiError, ChatRequest, Completion, Draft, Json

ShowDraft = Callable[[Draft], Awaitable[None]]
# Raises `ApiError` to refuse. For a stream, it gets a function to which it may give drafts meanwhile.
Backend = Callable[[ChatRequest, ShowDraft | None], Awaitable[Completion]]

CHAT_ROUTE = "/v1/chat/completions"

_PASSING_REFUSALS = (429, 503)


def make_app(
    backend_of: Callable[[str], Backend | None], model: str, most_body_bytes: int = 64 * 2**20
) -> web.Application:
    """`backend_of` gives what answers an API key, or None for a wrong one. A request may name any model."""

    def backend(request: web.Request) -> Backend:
        found = backend_of(bearer_key(request))
        if found is None:
            raise ApiError("The API key is wrong, or no longer in use.", code="invalid_api_key", status=401)
        return found

    async def complete(request: web.Request) -> web.StreamResponse:
        answer = backend(request)
        asked = protocol.read_request(await read_json(request))
        if asked.stream:
            chunks = protocol.Chunks(asked.model or model, with_usage=asked.stream_usage)
            return await _stream(request, answer, asked, chunks)
        return web.json_response(protocol.completion_body(await answer(asked, None), asked.model or model))

    async def list_models(request: web.Request) -> web.Response:
        backend(request)
        return web.json_response({"object": "list", "data": [protocol.model_body(model)]})

    async def describe_model(request: web.Request) -> web.Response:
        backend(request)
        return web.json_response(protocol.model_body(request.match_info["name"]))

    app = web.Application(middlewares=[_errors_as_json], client_max_size=most_body_bytes)
    app.router.add_post(CHAT_ROUTE, complete)
    app.router.add_get("/v1/models", list_models)
    app.router.add_get("/v1/models/{name:.+}", describe_model)
    return app


def bearer_key(request: web.Request) -> str:
    return request.headers.get("Authorization", "").partition(" ")[2].strip()


async def read_json(request: web.Request) -> object:
    """The request's body. One that says that it is too large is refused unread."""
    try:
        if (request.content_length or 0) <= request.client_max_size:
            return json.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:
        pass
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    limit = request.client_max_size
    raise ApiError(f"The request is larger than the limit of {limit:,} bytes.", code="request_too_large", status=413)


async def _stream(
    request: web.Request, answer: Backend, asked: ChatRequest, chunks: protocol.Chunks
) -> web.StreamResponse:
    """The stream starts with the first draft, so that an earlier refusal has its own status."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(events: Iterable[Json]) -> None:
        await response.prepare(request)
        if text := "".join(f"data: {json.dumps(event)}\n\n" for event in events):
            await response.write(text.encode())

    with suppress(ConnectionError):  # The client has left.
        try:
            completion = await answer(asked, lambda draft: send(chunks.of_draft(draft)))
            await send(chunks.of_completion(completion))
        except ApiError as error:
            if not response.prepared:
                raise
            await send([error.body])
        await response.write_eof(b"data: [DONE]\n\n")
    return response


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        refusal = error
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        routes = "POST /v1/chat/completions and GET /v1/models"
        refusal = ApiError(f"jaxrl serves {routes}, not {request.method} {request.path}.", status=error.status)
    except web.HTTPException as error:
        refusal = ApiError(error.text or error.reason, status=error.status)
    should_retry = json.dumps(refusal.status in _PASSING_REFUSALS)  # OpenAI's clients obey this header
    return web.json_response(refusal.body, status=refusal.status, headers={"x-should-retry": should_retry})
