"""Whether a server can sample for this run."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.models.architecture import Architecture
from jaxrl.models.families import family_named, read_architecture
from jaxrl.samplers.fleet.rotary import tables_difference
from jaxrl.samplers.fleet.server import Unsuitable
from jaxrl.weights.manager import StoreManager

log = logging.getLogger("jaxrl")


@dataclass
class ServerRequirements:
    """What a run needs of each server."""

    config: Config
    arch: Architecture
    tokenizer: str | None  # its digest
    longest_sequence: int
    store: StoreManager
    _warned_dtypes: set[str] = field(default_factory=set)

    def check(self, server: dict[str, Any]) -> None:
        """Raises `Unsuitable` unless a server's answer to /jaxrl/describe meets them."""
        config = self.config
        is_ours = server.get("server") == "jaxrl"  # and not SGLang
        if difference := self._architecture_difference(server["config"]):
            raise Unsuitable(f"it has another model, {server['model_path']} ({difference})")
        rotary = tables_difference(server.get("rope") or {}, self.arch)  # an older plugin sends none
        if rotary and not is_ours and config.sglang.probe_tolerance is None:
            raise Unsuitable(f"{rotary}. To go on all the same, set sglang.probe_tolerance=1")
        window = min((mixer.window for mixer in self.arch.mixers if mixer.window), default=math.inf)
        follows_window = is_ours or family_named(self.arch.family).sglang_follows_windows
        if not follows_window and window < self.longest_sequence and config.sglang.probe_tolerance is None:
            raise Unsuitable(
                f"SGLang does not follow this model's sliding window of {window} tokens, and this run reaches "
                f"{self.longest_sequence}. Use `jaxrl serve`, or to go on all the same, set sglang.probe_tolerance=1"
            )
        if server["quantization"]:
            raise Unsuitable(f"its model is quantised ({server['quantization']})")
        if server["tokenizer"] not in (None, self.tokenizer):
            raise Unsuitable(f"it has another tokenizer than {config.model.path}")
        if server["store_token"] != self.store.token:
            reason = server.get("store_error", "it sees other files there, or none")
            raise Unsuitable(f"it cannot read weights.store {self.store.url} ({reason})")
        if server["longest_sequence"] < self.longest_sequence:
            raise Unsuitable(
                f"it takes sequences of {server['longest_sequence']} tokens, and this run's reach "
                f"{self.longest_sequence}; see its --context-length{'' if is_ours else ' and --max-total-tokens'}"
            )
        if config.algorithm.routing_replay and not server["returns_routes"]:
            flag = "--config.algorithm.routing_replay" if is_ours else "--enable-return-routed-experts"
            raise Unsuitable(f"algorithm.routing_replay needs its {flag}")
        if config.sglang.colocate and not server["releases_memory"]:
            raise Unsuitable(f"sglang.colocate needs {'SGLang' if is_ours else 'its --enable-memory-saver'}")
        top_k = max(config.rollout.top_k, config.eval.top_k or 0)
        if (largest := server.get("largest_top_k", top_k)) < top_k:
            raise Unsuitable(f"it was compiled for a top_k of {largest}; give it --config.rollout.top_k={top_k}")
        if server.get("most_requests", math.inf) < config.sglang.concurrency:
            raise Unsuitable(f"its --max-requests ({server['most_requests']}) is below sglang.concurrency")
        if server["dtype"] != config.model.dtype and server["dtype"] not in self._warned_dtypes:
            self._warned_dtypes.add(server["dtype"])
            log.warning("A server computes in %s, but model.dtype is %s.", server["dtype"], config.model.dtype)

    def _architecture_difference(self, hf_config: dict[str, Any]) -> str:
        """The first way in which the server's model differs from the run's. Empty if there is none."""
        try:
            theirs = read_architecture(hf_config)
        except UserError as error:
            return str(error)
        their_values = dict(_values_of(theirs))
        for name, ours in _values_of(self.arch):
            if their_values.get(name) != ours:
                return f"its {name} is {their_values.get(name)!s:.40}, not {ours!s:.40}"
        return ""


def _values_of(arch: Architecture) -> Iterator[tuple[str, object]]:
    """Each plain value of an architecture, by name, but for how many positions it takes."""

    def flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
        for name, value in record.items():
            if isinstance(value, dict):
                yield from flattened(value, f"{prefix}{name}.")
            elif name != "max_positions":
                yield prefix + name, value

    record = dataclasses.asdict(arch)
    layers = record.pop("layer_specs")
    yield from flattened(record | {"layers": len(layers)})
    for number, layer in enumerate(layers):
        yield from flattened(layer, f"layer {number}'s ")
