"""Whether the fused GPU kernels can be used, and on what GPU. It imports none of their libraries."""

import logging
import sys
from functools import cache
from importlib.util import find_spec

import jax
import jax.numpy as jnp

from jaxrl.parallel.sharding import Layout

log = logging.getLogger("jaxrl")

PACKAGES = ("tokamax", "triton", "jax_triton")
HOPPER = 9  # the major compute capability
BLACKWELL = 10
_TOKAMAX_TYPES = ("bfloat16",)  # Exact float32 uses no tensor cores, and Triton takes very long to compile it.
_WIDEST_HEAD = 256  # Wider ones may not fit in shared memory.


def missing_packages() -> list[str]:
    return [name for name in PACKAGES if not find_spec(name)]


@cache  # so that it warns once
def uses_fused_kernels(platform: str, setting: str) -> bool:
    """`setting` is `model.gpu_kernels`."""
    if platform != "gpu" or setting != "fused":
        return False
    if missing := missing_packages():
        log.warning(
            "Using the plain XLA kernels, which are slower. The fused GPU kernels need Python 3.12 or later and "
            "the `cuda` extra; this is Python %d.%d, without %s. model.gpu_kernels=xla turns this warning off.",
            *sys.version_info[:2],
            ", ".join(missing),
        )
    return not missing


def uses_tokamax(layout: Layout, *head_widths: int) -> bool:
    """Whether training's experts, or its attention with heads of these widths, take tokamax's kernel."""
    suits = jnp.dtype(layout.dtype).name in _TOKAMAX_TYPES and all(width <= _WIDEST_HEAD for width in head_widths)
    return layout.fused_on_gpu and suits


def generation() -> int:
    """The major compute capability, or 0 for a device that is not NVIDIA's."""
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return int(major) if major.isdigit() else 0
