"""Products with a weight matrix. On CPU they are written in the forms that XLA has fast code for."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxrl.parallel.sharding import Layout


def project(
    x: Float[Array, "tokens inputs"],
    weight: Float[Array, "outputs inputs"],
    layout: Layout,
    dtype: DTypeLike | None = None,
    precision: lax.Precision | None = None,
) -> Float[Array, "tokens outputs"]:
    """x weight^T. The result has `dtype`, or else the type of `x`."""
    # Over several devices, `transposed` would gather its operand.
    on_one_cpu = layout.platform == "cpu" and layout.mesh.size == 1
    if on_one_cpu and layout.for_sampling:
        # The right operand is repacked on every call, so the small one goes there.
        return lax.optimization_barrier(_matmul_to_float32(weight, transposed(x))).T.astype(dtype or x.dtype)
    if on_one_cpu and x.dtype == jnp.bfloat16 and dtype is None and cpu_multiplies_bfloat16():
        return _project_bfloat16(x, weight)
    return jnp.einsum("ti,oi->to", x, weight, precision=precision, preferred_element_type=dtype)


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """False if Linux lists no instructions for it. Widening the operands is then quicker than XLA's emulation."""
    features = Path("/proc/cpuinfo")
    return not features.exists() or "bf16" in features.read_text()


def transposed(x: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """x^T, as a real copy. XLA would fold a plain transpose into the product, which then has no bfloat16 code."""
    if x.dtype == jnp.bfloat16:
        return lax.optimization_barrier(x.T.reshape(-1)).reshape(x.shape[::-1])
    return lax.optimization_barrier(x.T)


def _matmul_to_float32(a: Float[Array, "rows inner"], b: Float[Array, "inner columns"]) -> Float[Array, "rows columns"]:
    """a b, in float32. For a bfloat16 result, XLA would widen the operands first and take twice as long."""
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _project_bfloat16(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "tokens outputs"]:
    return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=jnp.float32).astype(x.dtype)


def _backward(residuals: tuple[Array, Array], d_out: Float[Array, "tokens outputs"]) -> tuple[Array, Array]:
    x, weight = residuals
    d_x = _matmul_to_float32(d_out, weight).astype(x.dtype)
    d_weight = _matmul_to_float32(transposed(d_out), x).astype(weight.dtype)
    return d_x, d_weight


_project_bfloat16.defvjp(lambda x, weight: (_project_bfloat16(x, weight), (x, weight)), _backward)
