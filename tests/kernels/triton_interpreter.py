"""Runs Triton kernels, tokamax's and ours, in Triton's interpreter where there is no GPU. It has no bfloat16."""

import threading

import jax
import numpy as np
import pytest

from jaxrl.kernels.gpu_libraries import missing_packages

needs_gpu_libraries = pytest.mark.skipif(bool(missing_packages()), reason="needs the gpu-kernels extra, on Python 3.12")
_one_at_a_time = threading.Lock()  # The interpreter's state is global, and each device calls it from its own thread.


def prepare(monkeypatch):
    """Call this before tokamax is first imported: Triton decides then whether to compile or to interpret."""
    if jax.default_backend() == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")


def use(monkeypatch):
    if missing_packages():
        pytest.skip(needs_gpu_libraries.kwargs["reason"])
    prepare(monkeypatch)
    if jax.default_backend() == "cpu":
        monkeypatch.setattr("jax_triton.triton_call", _triton_call)
        monkeypatch.setattr("tokamax._src.gpu_utils.has_triton_support", lambda device=None: True)
        # The interpreter leaves some constants as plain numbers, and tokamax takes those modulo others.
        monkeypatch.setattr("triton.language.constexpr.__rmod__", lambda self, other: other % self.value, raising=False)
        monkeypatch.setattr("jaxrl.kernels.gpu_libraries._TOKAMAX_TYPES", ("float32",))
        monkeypatch.setattr("jaxrl.kernels.gpu.decoding._MOST_PARTS", 2)  # Each program takes milliseconds.


def _triton_call(*arguments, kernel, out_type, grid, **options):
    """Outputs start as NaN, so that a use of what the kernel leaves unwritten shows."""
    from triton import language as tl
    from triton.runtime.interpreter import TensorHandle

    types = {"float32": tl.float32, "int32": tl.int32, "bool": tl.int1}
    constants = {name: value for name, value in options.items() if name in kernel.arg_names}
    refs = {i: argument for i, argument in enumerate(arguments) if isinstance(argument, jax.Ref)}
    arrays = [refs[i][...] if i in refs else argument for i, argument in enumerate(arguments)]

    def pointer(array):
        kind = tl.pointer_type(types[array.dtype.name])
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)

    def run(arrays):
        arrays = jax.tree.map(lambda x: np.array(x, order="C"), arrays)
        outputs = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), out_type)
        with _one_at_a_time, np.errstate(all="ignore"):
            kernel[grid](*jax.tree.map(pointer, [*arrays, *jax.tree.leaves(outputs)]), **constants)
        return outputs, {i: arrays[i] for i in refs}

    shapes = {i: jax.ShapeDtypeStruct(ref.shape, ref.dtype) for i, ref in refs.items()}
    outputs, updated = jax.pure_callback(run, (out_type, shapes), arrays)
    for i, ref in refs.items():
        ref[...] = updated[i]
    return outputs
