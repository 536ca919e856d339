"""What each generation of TPU is called, and how it is split into hosts."""

import re
from dataclasses import dataclass

from jaxrl.errors import UserError


@dataclass(frozen=True)
class Generation:
    api_name: str
    runtime: str  # empty where only GKE has the generation
    gke_label: str
    axes: int
    sizes: tuple[int, ...]  # besides whole cubes
    most_cubes: int = 0


_CORES_PER_CUBE = 128  # of 4x4x4 chips
_SIZES_2D = (1, 4, 8, 16, 32, 64, 128, 256)
_SIZES_3D = (8, 16, 32, 64)

GENERATIONS = {
    "v4": Generation("v4", "tpu-ubuntu2204-base", "tpu-v4-podslice", 3, _SIZES_3D, 64),
    "v5e": Generation("v5litepod", "v2-alpha-tpuv5-lite", "tpu-v5-lite-podslice", 2, _SIZES_2D),
    "v5p": Generation("v5p", "v2-alpha-tpuv5", "tpu-v5p-slice", 3, _SIZES_3D, 140),
    "v6e": Generation("v6e", "v2-alpha-tpuv6e", "tpu-v6e-slice", 2, _SIZES_2D),
    "tpu7x": Generation("tpu7x", "", "tpu7x", 3, (2, *_SIZES_3D), 144),
}


@dataclass(frozen=True)
class Slice:
    generation: Generation
    size: int  # chips of v5e and v6e; cores, two to a chip, of the others

    @staticmethod
    def of(hardware: str, flag: str = "--hardware", slices_flag: str = "--slices") -> "Slice":
        name, _, size = hardware.replace("v5litepod", "v5e").partition("-")
        if name not in GENERATIONS or not re.fullmatch(r"[1-9][0-9]*", size):
            raise UserError(
                f"{flag} must be like v6e-16, of {', '.join(GENERATIONS)}; got {hardware!r}. "
                f"Several slices are asked for with {slices_flag}."
            )
        found = Slice(GENERATIONS[name], int(size))
        generation = found.generation
        cubes, rest = divmod(found.size, _CORES_PER_CUBE)
        if found.size not in generation.sizes and (rest or cubes > generation.most_cubes):
            sizes = ", ".join(map(str, generation.sizes))
            if generation.most_cubes:
                sizes += f" and multiples of {_CORES_PER_CUBE} up to {generation.most_cubes * _CORES_PER_CUBE} cores"
            raise UserError(f"There is no {hardware}: its sizes are {sizes}.")
        return found

    @property
    def accelerator_type(self) -> str:
        return f"{self.generation.api_name}-{self.size}"

    @property
    def chips(self) -> int:
        return self.size // 2 if self.generation.axes == 3 else self.size

    @property
    def is_one_vm(self) -> bool:
        return self.size <= 8

    def topology(self) -> str:
        """The squarest shape, where the number of chips is a power of two."""
        if self.chips & (self.chips - 1):
            raise UserError(f"{self.accelerator_type} needs --topology, such as 4x4x12.")
        if (self.generation.axes, self.chips) == (3, 4):
            return "2x2x1"
        doublings, axes = self.chips.bit_length() - 1, self.generation.axes
        return "x".join(str(2 ** ((doublings + axis) // axes)) for axis in range(axes))
