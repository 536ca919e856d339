"""One request to an OpenAI-compatible server. No message from here holds the key."""

import json
import os
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

import aiohttp

from jaxrl.data.types import Message
from jaxrl.errors import UserError

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PASSING_STATUSES = (408, 409, 429)  # and all from 500


class Refused(Exception):
    """The server would answer the same request in the same way."""


class NoAnswer(Exception):
    """Another attempt may succeed."""


class Busy(NoAnswer):
    """The server is there, but cannot answer now."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds; 0 if it did not say


class Client:
    """Use it from one event loop, and close it."""

    def __init__(self, url: str, key_variable: str, fields: Mapping[str, object], timeout: float) -> None:
        """`fields` go into every request. Raises UserError for a bad address or key."""
        self.url = _endpoint(url)
        self._key = _read_key(key_variable) if key_variable else ""
        self._fields = fields
        self._timeout = timeout
        self._session: aiohttp.ClientSession | None = None

    async def complete(self, messages: Sequence[Message]) -> str:
        """The reply's text, which is empty if it was cut off. Raises Refused or NoAnswer."""
        try:
            # A redirect could take the key, or the responses, elsewhere.
            request = self._open().post(self.url, json={**self._fields, "messages": messages}, allow_redirects=False)
            async with request as reply:
                body = (await reply.read()).decode(errors="replace")
        except TimeoutError:
            raise NoAnswer(f"timed out after {self._timeout:g} s (reward.timeout)") from None
        except aiohttp.ClientError as error:
            raise NoAnswer(self.quote(f"{type(error).__name__}: {error}")) from None
        if reply.status == 200:
            return self._read_text(body)
        message = f"status {reply.status}: {self.quote(body)}"
        if reply.status >= 500 or reply.status in _PASSING_STATUSES:
            raise Busy(message, _seconds(reply.headers.get("Retry-After", "")))
        raise Refused(message)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def quote(self, text: str) -> str:
        """The server's text, fit for a log. Some servers repeat a key that they refuse."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]

    def _open(self) -> aiohttp.ClientSession:
        if not self._session:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # reward.concurrency is the limit
                headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
                timeout=aiohttp.ClientTimeout(total=self._timeout),
                trust_env=urlsplit(self.url).hostname not in _LOOPBACK,  # for HTTPS_PROXY
            )
        return self._session

    def _read_text(self, body: str) -> str:
        try:
            choice = json.loads(body)["choices"][0]
            text = choice["message"].get("content")
        except (ValueError, LookupError, TypeError, AttributeError):
            raise NoAnswer(f"the reply is no chat completion: {self.quote(body)}") from None
        # A reply that was cut off may end in a draft of its verdict, or in the 1 of 10.
        return text if isinstance(text, str) and choice.get("finish_reason") != "length" else ""


def _endpoint(url: str) -> str:
    """No error repeats the address, which may hold a secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError("judge's url must be an address such as http://HOST:PORT/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError("judge's url cannot have a password or a query, since settings are logged. Use api_key_env.")
    return url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"


def _read_key(variable: str) -> str:
    """No error repeats the variable's name, which may be the key itself by mistake."""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise UserError("judge's api_key_env must be the name of an environment variable, but that one is not set.")
    if not (key.isascii() and key.isprintable()):
        raise UserError("The variable that judge's api_key_env names holds characters that no key can have.")
    return key


def _seconds(header: str) -> float:
    return float(header) if header.replace(".", "", 1).isdecimal() else 0.0  # It may also be a date.
