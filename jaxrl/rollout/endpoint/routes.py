"""The routes under /v1, as an aiohttp application."""

import json
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxrl.rollout.endpoint import protocol
from jaxrl.rollout.endpoint.protocol import ApiError, ChatRequest, Completion

Backend = Callable[[ChatRequest], Awaitable[Completion]]  # which raises `ApiError` to refuse

_MOST_BODY_BYTES = 64 * 2**20


def make_app(backend_of: Callable[[str], Backend | None], model: str) -> web.Application:
    """`backend_of` gives what answers an API key, or None for a wrong one. A request may name any model."""

    def backend(request: web.Request) -> Backend:
        found = backend_of(request.headers.get("Authorization", "").partition(" ")[2].strip())
        if found is None:
            raise ApiError("The API key is wrong, or no longer in use.", code="invalid_api_key", status=401)
        return found

    async def complete(request: web.Request) -> web.Response:
        answer = backend(request)
        try:
            body = json.loads(await request.read())
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from None
        asked = protocol.read_request(body)
        completion = await answer(asked)
        if not asked.stream:
            return web.json_response(protocol.completion_body(completion, asked.model or model))
        chunks = protocol.completion_chunks(completion, asked.model or model, with_usage=asked.stream_usage)
        events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
        return web.Response(text=events, content_type="text/event-stream")

    async def list_models(request: web.Request) -> web.Response:
        backend(request)
        return web.json_response({"object": "list", "data": [protocol.model_body(model)]})

    async def describe_model(request: web.Request) -> web.Response:
        backend(request)
        return web.json_response(protocol.model_body(request.match_info["name"]))

    app = web.Application(middlewares=[_errors_as_json], client_max_size=_MOST_BODY_BYTES)
    app.router.add_post("/v1/chat/completions", complete)
    app.router.add_get("/v1/models", list_models)
    app.router.add_get("/v1/models/{name:.+}", describe_model)
    return app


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
    # OpenAI's clients obey this header. No refusal here passes with time.
    return web.json_response(refusal.body, status=refusal.status, headers={"x-should-retry": "false"})
