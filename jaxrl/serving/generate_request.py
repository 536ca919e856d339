"""Reads the body of a request to /generate."""

import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.rollout.endpoint.protocol import ApiError, Json
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.samplers.types import Sampling

_PARAMETERS = {"max_new_tokens", "temperature", "top_p", "top_k", "stop_token_ids", "ignore_eos"}
_LARGEST_TEMPERATURE = 1e6


@dataclass(frozen=True)
class GenerateRequest:
    prompt: np.ndarray
    sampling: Sampling
    stop_tokens: tuple[int, ...]
    key: tuple[int, ...]
    routes_from: int | None  # the first position whose routes are wanted
    takes_arrays: bool  # in base64, in place of SGLang's lists


def read_generate(body: Json, spec: SamplerSpec) -> GenerateRequest:
    """Refuses whatever the sampler was not compiled for."""
    prompt = _whole_numbers(body, "input_ids")
    if not prompt or min(prompt) < 0 or max(prompt) >= spec.vocab:
        raise ApiError(f"`input_ids` must list at least one token, each from 0 to {spec.vocab - 1}.")
    room = spec.longest_sequence - len(prompt)
    if room < 1:
        raise ApiError(f"The prompt has {len(prompt)} tokens, and --context-length is {spec.longest_sequence}.")
    given = body.get("sampling_params") or {}
    if not isinstance(given, dict) or given.keys() - _PARAMETERS:
        raise ApiError(f"`sampling_params` must be an object, with any of: {', '.join(sorted(_PARAMETERS))}.")
    sampling = Sampling(
        max_new_tokens=_number(given, "max_new_tokens", int, room, 1, room),
        temperature=_number(given, "temperature", float, 1, 0, _LARGEST_TEMPERATURE),
        top_p=_number(given, "top_p", float, 1, 1e-6, 1),
        top_k=max(0, _number(given, "top_k", int, -1, -1, spec.largest_top_k)),
    )
    stop_tokens = () if given.get("ignore_eos") else (*spec.stop_tokens, *_whole_numbers(given, "stop_token_ids"))
    routes_from = None
    if body.get("return_routed_experts"):
        if not spec.record_routes:
            raise ApiError("Returning routes needs a server started with --config.algorithm.routing_replay.")
        routes_from = _number(body, "routed_experts_start_len", int, 0, 0, len(prompt))
    key = tuple(_whole_numbers(body, "jaxrl_key")) or (secrets.randbits(63), 0)
    return GenerateRequest(
        np.array(prompt, np.int32), sampling, stop_tokens, key, routes_from, bool(body.get("jaxrl_arrays"))
    )


def _whole_numbers(given: Json, name: str) -> list[int]:
    values = given.get(name) or []
    if not isinstance(values, list) or set(map(type, values)) - {int}:
        raise ApiError(f"`{name}` must be a list of whole numbers.")
    return values


def _number(given: Json, name: str, kind: type, default: float, low: float, high: float) -> Any:
    value = given.get(name, default)
    if type(value) not in (int, kind) or not low <= value <= high:
        raise ApiError(f"`{name}` must be a number from {low} to {high} on this server; got {value!r:.40}.")
    return kind(value)
