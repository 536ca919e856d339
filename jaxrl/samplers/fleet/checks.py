"""Whether a server can sample for this run."""

import dataclasses
import logging
from dataclasses import dataclass, field
from typing import Any

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.models.architecture import Architecture
from jaxrl.models.families import read_architecture
from jaxrl.samplers.fleet.rotary import rotary_difference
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
        if difference := self._architecture_difference(server["config"]):
            raise Unsuitable(f"it has another model, {server['model_path']} ({difference})")
        rotary = rotary_difference(server.get("rope") or {}, self.arch.rope_gain)  # an older plugin sends none
        if rotary and config.sglang.probe_tolerance is None:
            raise Unsuitable(f"{rotary}. To go on all the same, set sglang.probe_tolerance=1")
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
                f"{self.longest_sequence}; see its --context-length and --max-total-tokens"
            )
        if config.algorithm.routing_replay and not server["returns_routes"]:
            raise Unsuitable("algorithm.routing_replay needs its --enable-return-routed-experts")
        if config.sglang.colocate and not server["releases_memory"]:
            raise Unsuitable("sglang.colocate needs its --enable-memory-saver")
        if server["dtype"] != config.model.dtype and server["dtype"] not in self._warned_dtypes:
            self._warned_dtypes.add(server["dtype"])
            log.warning("A server computes in %s, but model.dtype is %s.", server["dtype"], config.model.dtype)

    def _architecture_difference(self, hf_config: dict[str, Any]) -> str:
        """The first way in which the server's model differs from the run's. Empty if there is none."""
        try:
            theirs = dataclasses.asdict(read_architecture(hf_config))
        except UserError as error:
            return str(error)
        for name, ours in dataclasses.asdict(self.arch).items():
            if name != "max_positions" and theirs.get(name) != ours:
                return f"its {name} is {theirs.get(name)!s:.40}, not {ours!s:.40}"
        return ""
