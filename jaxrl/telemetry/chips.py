"""What is known of common accelerators, from their makers' data sheets and what their drivers report."""

import re
from typing import NamedTuple

MIB = 2**20
GIB = 2**30
MARGIN_MIB = 2048  # a peak should stay this far below the capacity


class Chip(NamedTuple):
    platform: str
    kind: str  # a regular expression for JAX's `device_kind`
    memory_gib: float  # of a TPU, what its runtime leaves for programs
    tflops: float  # dense bfloat16
    link_gbps: float  # gigabytes a second that a collective brings to one chip, within a slice or a node


CHIPS = {
    "v4": Chip("tpu", r"TPU v4$", 30.75, 275, 270),
    "v5e": Chip("tpu", r"TPU v5(e| lite)", 15.75, 197, 180),
    "v5p": Chip("tpu", r"TPU v5p?$", 95.74, 459, 540),
    "v6e": Chip("tpu", r"TPU v6(e| lite)", 31.25, 918, 360),
    "a100-40gb": Chip("gpu", r"A100.*40GB", 40.0, 312, 300),
    "a100": Chip("gpu", r"A100", 80.0, 312, 300),
    "h100-pcie": Chip("gpu", r"H100 PCIe", 79.6, 756, 64),
    "h100-nvl": Chip("gpu", r"H100 NVL", 93.5, 835, 64),
    "h100": Chip("gpu", r"H100", 79.6, 989, 450),
    "h200": Chip("gpu", r"\bH200(?! NVL)", 140.4, 989, 450),
    "b200": Chip("gpu", r"\bB200", 179.0, 2250, 900),
}


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.search(chip.kind, device_kind)), None)
