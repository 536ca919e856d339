"""Reads names of hardware, such as `v6e-16`, `2xv5p-128`, `h100-8` and `cpu`."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from jaxrl.errors import UserError
from jaxrl.telemetry.chips import CHIPS, GIB, MARGIN_MIB, MIB
from jaxrl.telemetry.gauges import host_capacity

GPUS_PER_NODE = 8
GPU_SHARE = 0.95  # of a GPU's memory, that JAX can be given
USUAL_GPU_SHARE = 0.75  # that it takes by default

_NAME = re.compile(r"(?:(?P<slices>[1-9]\d*)x)?(?P<chip>.+?)(?:-(?P<size>[1-9]\d*))?")
_COUNTS_CORES = ("v4", "v5p")  # two on a chip
# By the number of chips.
_TOPOLOGIES_2D = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_TOPOLOGIES_3D = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4"}
_MOST_CHIPS = {"v4": 4096, "v5p": 6144}
# Offloading may take about half of what a usual host has for each of its chips.
_OFFLOAD_GIB = {"v4": 48, "v5e": 22, "v5p": 52, "v6e": 84}
_GPU_OFFLOAD_GIB = 64


@dataclass(frozen=True)
class Hardware:
    """A number of chips of one kind."""

    chip: str
    chips: int  # in one slice
    slices: int = 1

    @staticmethod
    def named(name: str) -> "Hardware":
        found = _NAME.fullmatch(name.strip().lower().replace("v5litepod", "v5e").replace("a100-80gb", "a100"))
        if not found or found["chip"] not in (*CHIPS, "cpu"):
            raise UserError(
                f"Unknown hardware {name!r}. Give a chip and a size, as in v6e-16, h100-8 or, for two slices, "
                f"2xv5p-128; or cpu. The chips are {', '.join(CHIPS)}."
            )
        chip = found["chip"]
        size = int(found["size"] or 1)
        chips, odd = divmod(size, 2 if chip in _COUNTS_CORES else 1)
        hardware = Hardware(chip, chips, int(found["slices"] or 1))
        if hardware.platform != "tpu" and hardware.slices > 1:
            raise UserError(f"Only TPUs come in slices. Count all the devices, as in {chip}-{hardware.devices}.")
        if hardware.platform == "tpu" and (odd or not found["size"] or not hardware.topology):
            sizes = [other.name for other in Hardware(chip, 0).larger()]
            raise UserError(f"{name} is not a size of slice. The usual ones are {', '.join(sizes)}.")
        return hardware

    @property
    def name(self) -> str:
        size = self.chips * (2 if self.chip in _COUNTS_CORES else 1)
        name = "cpu" if (self.chip, size) == ("cpu", 1) else f"{self.chip}-{size}"
        return name if self.slices == 1 else f"{self.slices}x{name}"

    @property
    def platform(self) -> str:
        return CHIPS[self.chip].platform if self.chip in CHIPS else "cpu"

    @property
    def devices(self) -> int:
        return self.chips * self.slices

    @property
    def capacity(self) -> float:
        """Bytes that a run may use on one chip; for `cpu`, on this machine."""
        if self.platform == "cpu":
            return host_capacity()
        return CHIPS[self.chip].memory_gib * GIB * (GPU_SHARE if self.platform == "gpu" else 1)

    @property
    def limit(self) -> float:
        """The most bytes that a plan aims for: the capacity, less a margin."""
        return self.capacity - MARGIN_MIB * MIB

    @property
    def offload_limit(self) -> float:
        """Bytes of host memory that offloading may take for each chip."""
        return _OFFLOAD_GIB.get(self.chip, _GPU_OFFLOAD_GIB) * GIB

    @property
    def topology(self) -> str | None:
        """A TPU slice's shape. A large one in 3D is the most compact block of 4x4x4 cubes."""
        if self.chip not in _COUNTS_CORES:
            return _TOPOLOGIES_2D.get(self.chips)
        cubes, rest = divmod(self.chips, 64)
        if rest or not 0 < self.chips <= _MOST_CHIPS[self.chip]:
            return _TOPOLOGIES_3D.get(self.chips)
        sides = _divisors(cubes)
        blocks = [block for block in itertools.combinations_with_replacement(sides, 3) if math.prod(block) == cubes]
        return "x".join(str(4 * side) for side in min(blocks, key=sum))

    @property
    def sides(self) -> list[int]:
        """The lengths of a TPU slice's axes. Other hardware has none."""
        return [int(side) for side in self.topology.split("x")] if self.platform == "tpu" and self.topology else []

    @property
    def wraparound(self) -> list[bool]:
        """Whether each axis has a link between its two ends: in 3D for whole cubes, and in 2D for a side of 16."""
        if self.chip in _COUNTS_CORES:
            return [self.chips % 64 == 0 for _ in self.sides]
        return [side == 16 for side in self.sides]

    def link_share(self, devices: int) -> float:
        """The share of `Chip.link_gbps` that a collective among `devices` chips gets, in the best block of that many.

        That figure is for a ring along every axis. A line, which a block has where it does not close a ring, carries
        half as much. An axis along which the block is one chip thick carries nothing.
        """
        if not self.sides:
            return 1.0
        choices = [
            [(length, 1.0 if wraps and length == side else 0.5 * (length > 1)) for length in _divisors(side)]
            for side, wraps in zip(self.sides, self.wraparound, strict=True)
        ]
        chips = math.gcd(devices, self.chips)
        blocks = (block for block in itertools.product(*choices) if math.prod(length for length, _ in block) == chips)
        return max(sum(share for _, share in block) for block in blocks) / len(self.sides)

    def larger(self) -> Iterator["Hardware"]:
        """Yields more of the same chip, by powers of two."""
        for chips in (2**power for power in range(13 if self.platform == "tpu" else 11)):
            other = dataclasses.replace(self, chips=chips)
            if chips > self.chips and (self.platform == "gpu" or (self.platform == "tpu" and other.topology)):
                yield other


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
