"""Puts a server's routes together."""

from aiohttp import web

from jaxrl.models.checkpoints.files import read_json
from jaxrl.rollout.endpoint.routes import make_app
from jaxrl.serving.access import HEALTH_ROUTE, Access
from jaxrl.serving.chats import Chats
from jaxrl.serving.fleet_routes import FleetRoutes
from jaxrl.serving.service import Service
from jaxrl.trainer.base_model import BaseModel
from jaxrl_sglang.identity import tokenizer_digest

_BYTES_PER_TOKEN = 32  # of a request's body; several times what text or ids take
_LEAST_BODY_LIMIT = 2**20


def most_body_bytes(longest_sequence: int) -> int:
    return max(_LEAST_BODY_LIMIT, _BYTES_PER_TOKEN * longest_sequence)


def build_app(service: Service, chats: Chats, fleet: FleetRoutes, name: str, access: Access) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        state = {"requests": access.held.total(), "pages_in_use": service.sampler.pages_in_use}
        return web.json_response(state | {"weight_version": service.version})

    limit = most_body_bytes(service.spec.longest_sequence)
    app = make_app(lambda key: chats.answer if access.may_chat(key) else None, name, limit)
    app.middlewares.append(access.guard)
    app.router.add_get(HEALTH_ROUTE, health)
    app.add_routes(fleet.table())
    return app


def describe(service: Service, base: BaseModel, access: Access) -> dict[str, object]:
    """What a trainer checks before it uses this server."""
    spec = service.spec
    folder = base.pretrained.folder
    return {
        "server": "jaxrl",
        "model_path": base.config.model.path,
        "config": read_json(folder / "config.json"),
        "tokenizer": tokenizer_digest(folder),
        "dtype": base.config.model.dtype,
        "cache_dtype": "auto",
        "quantization": None,
        "longest_sequence": spec.longest_sequence,
        "returns_routes": spec.record_routes,
        "releases_memory": False,
        "largest_top_k": spec.largest_top_k,
        "most_requests": access.most_requests,
    }
