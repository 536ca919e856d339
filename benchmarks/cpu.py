"""Names this machine's CPU and its vector instructions, which decide what a figure means."""

import os
import platform
from pathlib import Path
from typing import NamedTuple

# Linux's flags for x86 and Arm, the widest first.
_VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2", "avx": "AVX", "sve2": "SVE2", "sve": "SVE", "asimd": "NEON"}
_BFLOAT16 = {"amx_bf16": "AMX-BF16", "avx512_bf16": "AVX512-BF16", "bf16": "BF16"}


class Cpu(NamedTuple):
    name: str
    vectors: str
    bfloat16: str  # empty where it has no instructions for that type, or does not say

    @property
    def instructions(self) -> str:
        return f"{self.vectors}, {self.bfloat16 or 'no BF16'}"

    def __str__(self) -> str:
        return f"{self.name}, {os.cpu_count()} cores: {self.instructions}"


def this_cpu() -> Cpu:
    file = Path("/proc/cpuinfo")
    return from_cpuinfo(file.read_text() if file.exists() else "")


def from_cpuinfo(text: str) -> Cpu:
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}
    flags = fields.get("flags", fields.get("Features", "")).split()
    return Cpu(
        name=fields.get("model name") or platform.machine(),
        vectors=next((name for flag, name in _VECTORS.items() if flag in flags), "unknown instructions"),
        bfloat16=next((name for flag, name in _BFLOAT16.items() if flag in flags), ""),
    )
