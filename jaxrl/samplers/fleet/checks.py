"""Whether a server can sample for this run."""

import dataclasses
import logging
from dataclasses import dataclass, field
from typing import Any

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.models.architecture import Architecture, read_architecture
from jaxrl.samplers.fleet.server import Unsuitable
from jaxrl.weights.keeper import Keeper

log = logging.getLogger("jaxrl")


@dataclass
class Needs:
    config: Config
    arch: Architecture
    tokenizer: str | None
    longest_sequence: int
    keeper: Keeper
    _other_types: set[str] = field(default_factory=set)

    def check(self, server: dict[str, Any]) -> None:
        config, model = self.config, server["model_path"]
        faults = {
            f"it has another model, {model} ({self._difference(server['config'])})": self._difference(server["config"]),
            f"its model is quantised ({server['quantization']})": server["quantization"],
            f"it has another tokenizer than {config.model.path}": server["tokenizer"] not in (None, self.tokenizer),
            f"it cannot read weights.store {self.keeper.url} "
            f"({server.get('store_error', 'it sees other files there, or none')})": (
                server["store_token"] != self.keeper.token
            ),
            f"it takes sequences of {server['longest_sequence']} tokens, and this run's reach {self.longest_sequence}; "
            "see its --context-length and --max-total-tokens": server["longest_sequence"] < self.longest_sequence,
            "algorithm.routing_replay needs its --enable-return-routed-experts": (
                config.algorithm.routing_replay and not server["returns_routes"]
            ),
            "sglang.colocate needs its --enable-memory-saver": config.sglang.colocate and not server["releases_memory"],
        }
        for fault, present in faults.items():
            if present:
                raise Unsuitable(fault)
        if server["dtype"] not in (config.model.dtype, *self._other_types):
            self._other_types.add(server["dtype"])
            log.warning("A server computes in %s, but model.dtype is %s.", server["dtype"], config.model.dtype)

    def _difference(self, hf_config: dict[str, Any]) -> str:
        try:
            theirs = dataclasses.asdict(read_architecture(hf_config))
        except UserError as error:
            return str(error)
        for name, ours in dataclasses.asdict(self.arch).items():
            if name != "max_positions" and theirs.get(name) != ours:
                return f"its {name} is {theirs.get(name)!s:.40}, not {ours!s:.40}"
        return ""
