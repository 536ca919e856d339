"""Who may call which routes, and how many requests are held at once."""

import hmac
import os
from collections import Counter
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler

from jaxrl.rollout.endpoint.protocol import ApiError
from jaxrl.rollout.endpoint.routes import CHAT_ROUTE, bearer_key
from jaxrl.secrets import API_KEY_VARIABLE
from jaxrl.serving.fleet_routes import GENERATE_ROUTE
from jaxrl_sglang import ADMIN_KEY_VARIABLE

HEALTH_ROUTE = "/health"


@dataclass
class Access:
    """Chats and a trainer's requests are counted apart, so that many chats cannot have a trainer refused."""

    on_loopback: bool
    most_requests: int
    held: Counter[str] = field(default_factory=Counter)  # by route
    _api_key: str = field(default_factory=lambda: os.environ.get(API_KEY_VARIABLE, "").strip(), repr=False)
    _admin_key: str = field(default_factory=lambda: os.environ.get(ADMIN_KEY_VARIABLE, "").strip(), repr=False)

    @property
    def has_key(self) -> bool:
        return bool(self._api_key or self._admin_key)

    def may_chat(self, key: str) -> bool:
        return not self.has_key or _matches(key, self._api_key) or _matches(key, self._admin_key)

    def may_train(self, key: str) -> bool:
        """The fleet's routes change the weights, so only a server with no key at all, on loopback, leaves them open."""
        return _matches(key, self._admin_key) or (self.on_loopback and not self.has_key)

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuses a request before its body is read. The chat routes check their own key."""
        path = request.path
        is_for_fleet = not request.match_info.http_exception and not path.startswith(("/v1/", HEALTH_ROUTE))
        if is_for_fleet and not self.may_train(bearer_key(request)):
            raise ApiError(f"{path} needs the admin key. Set {ADMIN_KEY_VARIABLE} on both sides.", status=401)
        if path not in (CHAT_ROUTE, GENERATE_ROUTE):
            return await handler(request)
        if self.held[path] >= self.most_requests:
            message = f"The server already holds {self.most_requests} requests (--max-requests). Try again later."
            raise ApiError(message, code="rate_limit_exceeded", status=429)
        self.held[path] += 1
        try:
            return await handler(request)
        finally:
            self.held[path] -= 1


def _matches(given: str, key: str) -> bool:
    return bool(key) and hmac.compare_digest(given.encode(errors="replace"), key.encode(errors="replace"))
