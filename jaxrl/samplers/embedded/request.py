"""A request, and what has been sampled for it so far."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int32, Integer

from jaxrl.samplers.embedded.page_table import Tokens
from jaxrl.samplers.stop_strings import find_stop_string
from jaxrl.samplers.types import Sampling, Sequence


@dataclass(frozen=True)
class Request:
    number: int
    prompt: np.ndarray
    sampling: Sampling
    key: tuple[int, ...]  # see `Sampler.generate`
    version: int  # of the weights
    follows: tuple[int, ...] | None = None  # the key, less its turn, of an earlier request that may have left it pages
    stop_tokens: tuple[int, ...] | None = None  # in place of the sampler's own
    streamed: bool = False  # its tokens are reported as they are sampled


class Generation:
    """A request in progress. It outlasts its pages: when it loses them, they are computed again from its tokens."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.length = len(request.prompt)
        self.finish_reason: str | None = None
        self.preempted = False
        self.routes: np.ndarray | None = None  # [tokens, layers, top_k], as first computed
        # From the key alone, so that neither the slot nor the pages change what is drawn.
        digest = hashlib.blake2b(repr(tuple(map(int, request.key))).encode(), digest_size=8).digest()
        self.seed = np.frombuffer(digest, "<u4")
        self._tokens = np.pad(request.prompt, (0, request.sampling.max_new_tokens))
        self._logprobs = np.zeros(len(self._tokens), np.float32)
        self._stop_string: str | None = None
        self._kept: int | None = None  # tokens of the response, once a stop token or a stop string has ended it

    @property
    def tokens(self) -> Tokens:
        return self._tokens[: self.length]

    @property
    def context(self) -> Tokens:
        """What the cache must hold before decoding. The last token is decoded, so that prefill needs no head."""
        return self._tokens[: self.length - 1]

    @property
    def sampled(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        return len(self._tokens) - self.length

    @property
    def ran_past_its_end(self) -> bool:
        """Whether its last burst went on after the response's end, as the devices know only the sampler's stops."""
        return self._kept is not None and self._kept < self.sampled

    def extend(
        self,
        tokens: Int32[np.ndarray, " new"],
        logprobs: Float[np.ndarray, " new"],
        stop_tokens: tuple[int, ...],
        text_of: Callable[[np.ndarray], str],
    ) -> None:
        """Appends sampled tokens, and notes whether they end the response."""
        checked = self.sampled
        new = slice(self.length, self.length + len(tokens))
        self._tokens[new] = tokens
        self._logprobs[new] = logprobs
        self.length = new.stop
        response = self.tokens[len(self.request.prompt) :]
        if self.request.stop_tokens is not None:
            stop_tokens = self.request.stop_tokens
        self._kept = next(
            (count for count, token in enumerate(tokens.tolist(), checked + 1) if token in stop_tokens), None
        )
        if found := find_stop_string(response[: self._kept], self.request.sampling.stop, text_of, checked):
            self._stop_string = found.string
            self._kept = found.tokens
        if self._kept is not None:
            self.finish_reason = "stop"
        elif not self.remaining:
            self.finish_reason = "length"

    def keep_routes(self, routes: Integer[np.ndarray, "tokens layers top_k"]) -> None:
        """Takes the routes of its cached tokens. Those that it has stay, since its samples came from them."""
        self.routes = routes if self.routes is None else np.concatenate([self.routes, routes[len(self.routes) :]])

    def result(self) -> Sequence:
        """What has been sampled. If the response has not ended, its finish reason is `abort`."""
        count = self._kept or self.sampled
        response = slice(len(self.request.prompt), len(self.request.prompt) + count)
        return Sequence(
            prompt=self.request.prompt,
            response=self._tokens[response].copy(),
            logprobs=self._logprobs[response].copy(),
            loss_mask=np.ones(count, bool),
            versions=np.full(count, self.request.version, np.int32),
            finish_reason=self.finish_reason or "abort",
            routes=None if self.routes is None else self.routes[: response.stop - 1],
            stop_string=self._stop_string,
        )
