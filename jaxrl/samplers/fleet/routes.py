"""Reads the experts that a server says it chose, and refuses a record that no router could have made."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Integer

from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.moe import route_type
from jaxrl.samplers.fleet.runners import RECORDING_RUNNER
from jaxrl.samplers.fleet.server import Reply, Request, Unsuitable


@dataclass(frozen=True)
class RouteReader:
    layers: int
    top_k: int
    experts: int
    unrecorded: tuple[int, ...] = ()  # layers that are dense or take their experts from a table. SGLang sends zeros

    @staticmethod
    def of(arch: Architecture) -> "RouteReader":
        unrecorded = [number for number, layer in enumerate(arch.layer_specs) if not layer.feed_forward.records_routes]
        return RouteReader(arch.layers, arch.top_k, arch.experts, tuple(unrecorded))

    def read(self, request: Request, reply: Reply) -> Integer[np.ndarray, "positions layers top_k"] | None:
        """The routes of the positions that `request` asked for, or None if `reply` does not have them all.

        Raises `Unsuitable` if they cannot be the router's.
        """
        positions = len(request.tokens) + len(reply.tokens) - 1 - (request.routes_from or 0)
        routes = reply.read_routes((positions, self.layers, self.top_k))
        if routes is None:
            return None
        if routes.max() >= self.experts:
            raise Unsuitable(f"its routes name expert {routes.max()}, and the model has {self.experts}")
        narrow = routes.astype(route_type(self.experts))
        repeats = _repeats_an_expert(narrow)
        repeats[:, list(self.unrecorded)] = False
        if repeats.any():
            position, layer = np.argwhere(repeats)[0]
            raise Unsuitable(
                f"its routes repeat an expert ({narrow[position, layer].tolist()} in layer {layer}), so its MoE "
                f"runner does not record them; start it with --moe-runner-backend {RECORDING_RUNNER}"
            )
        return narrow


def _repeats_an_expert(routes: Integer[np.ndarray, "positions layers top_k"]) -> np.ndarray:
    # Many times faster than sorting each route, and host 0 does this for every token.
    choices = np.ascontiguousarray(np.moveaxis(routes, -1, 0))
    repeats = np.zeros(routes.shape[:-1], bool)
    for i, choice in enumerate(choices):
        for earlier in choices[:i]:
            repeats |= choice == earlier
    return repeats
