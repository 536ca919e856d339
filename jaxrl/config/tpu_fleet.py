"""The flags that turn one recipe into a trainer and the `jaxrl serve` slices that sample for it.

`tpu/launch` passes them on and `jaxrl plan` applies them, so that both mean the same pair.
"""

import dataclasses
import re

from jaxrl.config.language import Config, MeshConfig
from jaxrl.errors import UserError

TRAINER_FLAGS = ("--config.rollout.engine=sglang", "--config.sglang.colocate=false")


def read_fleet_mesh(text: str) -> MeshConfig | None:
    """Reads `--fleet-mesh`, such as `tensor=4,expert=2`. The data axis takes the chips that are left."""
    if not text:
        return None
    entries = [re.fullmatch(r"\s*(tensor|expert)=([1-9][0-9]*)\s*", entry) for entry in text.split(",")]
    sizes = {entry[1]: int(entry[2]) for entry in entries if entry}
    if len(sizes) != len(entries):
        raise UserError(f"--fleet-mesh must be like tensor=4 or tensor=4,expert=2; got {text!r}.")
    return MeshConfig(**sizes)


def check_fleet_mesh(mesh: MeshConfig | None, chips: int) -> None:
    if mesh and chips % (mesh.tensor * mesh.expert):
        raise UserError(f"--fleet-mesh takes {mesh.tensor * mesh.expert} chips, which do not divide a slice's {chips}.")


def server_config(config: Config, mesh: MeshConfig | None) -> Config:
    """What `server_flags` makes of the trainer's config."""
    rollout = dataclasses.replace(config.rollout, shard_weights=not mesh)
    return dataclasses.replace(config, mesh=mesh or MeshConfig(), rollout=rollout)


def server_flags(mesh: MeshConfig | None) -> list[str]:
    """Replaces the trainer's mesh. With none of its own, a server splits the weights as far as they divide."""
    sizes = dataclasses.asdict(mesh or MeshConfig())
    flags = [f"--config.mesh.{axis}={size}" for axis, size in sizes.items()]
    return [*flags, f"--config.rollout.shard_weights={'false' if mesh else 'true'}"]
