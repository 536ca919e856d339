"""This machine's limits under XLA: the fastest of a few matmuls, and of a few passes over memory."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks import turns
from benchmarks.harness import Bench, Result, Side
from benchmarks.table import Line, spread

REPEATS = 5
# Rows, terms of each sum, and columns.
MATMULS = {"cpu": [(2048, 2048, 2048), (4096, 576, 1536), (1280, 1536, 576)], "gpu": [(8192, 8192, 8192)]}
BYTES = {"cpu": 2**29, "gpu": 2**32}  # far more than any cache holds

Case = tuple[float, Callable[[], Any]]  # FLOPs or bytes, and the work


def row(bench: Bench) -> Iterator[Line]:
    found = limits(bench)
    for key, work, unit in (
        ("float32", "matmul, float32", " GFLOP/s"),
        ("bfloat16", "matmul, bfloat16", " GFLOP/s"),
        ("bandwidth", "memory bandwidth", " GB/s"),
    ):
        best = spread(found[key], ".0f", unit, centre=max(found[key]))
        yield Line(f"Best {work} (JAX {found['jax']})", "", best)


def limits(bench: Bench) -> Result:
    """The repeats of the best case of each: `float32` and `bfloat16` in GFLOP/s, and `bandwidth` in GB/s."""
    return bench.call("this machine", __name__, {"smoke": bench.smoke})


def matmul_side(bench: Bench, dtype: str) -> Side:
    """Each of its steps has the `gflops` of the fastest repeat of the fastest matmul."""
    arguments = {"smoke": bench.smoke, "dtype": dtype, "steps": bench.steps + 1}
    return bench.function(f"matmuls, {dtype}", __name__, arguments)


def measure(smoke: bool, dtype: str = "", steps: int = 0) -> Result:
    import jax

    if dtype:
        matmuls = _matmuls(dtype, smoke)
        for _ in range(steps):
            turns.end_step({"gflops": max(_fastest(matmuls))})
        return {}
    found = {dtype: _fastest(_matmuls(dtype, smoke)) for dtype in ("float32", "bfloat16")}
    return found | {"bandwidth": _fastest(_passes_over_memory(smoke)), "jax": jax.__version__}


def _fastest(cases: list[Case]) -> list[float]:
    """The repeats of the case with the fastest one, in billions a second."""
    import jax

    def rates(amount: float, work: Callable[[], Any]) -> list[float]:
        seconds = []
        for _ in range(REPEATS + 1):
            started = time.perf_counter()
            jax.block_until_ready(work())
            seconds.append(time.perf_counter() - started)
        return [amount / taken / 1e9 for taken in seconds[1:]]

    return max((rates(*case) for case in cases), key=max)


def _matmuls(dtype: str, smoke: bool) -> list[Case]:
    import jax
    import jax.numpy as jnp
    import numpy as np

    rng = np.random.default_rng(0)
    cases: list[Case] = []
    for m, k, n in [(128, 128, 128)] if smoke else MATMULS[jax.default_backend()]:
        a, b = (jax.device_put(rng.random(size, np.float32).astype(jnp.dtype(dtype))) for size in ((m, k), (k, n)))
        for result in {dtype, "float32"}:
            dot = jax.jit(partial(jnp.dot, preferred_element_type=result))
            cases.append((2 * m * k * n, partial(dot, a, b)))
    return cases


def _passes_over_memory(smoke: bool) -> list[Case]:
    import jax
    import jax.numpy as jnp

    array = jnp.ones(((2**20 if smoke else BYTES[jax.default_backend()]) // 4096, 1024), jnp.float32)
    add = jax.jit(lambda x: x + 1, donate_argnums=0)

    def add_in_place() -> jax.Array:
        nonlocal array
        array = add(array)
        return array

    return [(array.nbytes, partial(jax.jit(jnp.dot), array, jnp.ones(1024))), (2 * array.nbytes, add_in_place)]
