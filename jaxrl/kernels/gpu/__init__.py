"""The fused GPU kernels. They need tokamax and Triton, so this package is imported only where they run."""

from collections.abc import Callable
from typing import Any

import jax_triton
from jax.interpreters import partial_eval

# JAX 0.12 gives a rule for removing dead code one more argument, before the equation, and jax-triton 0.4 fails on that.
if jax_triton.__version_info__ < (0, 5):
    _call = jax_triton.triton_lib.triton_kernel_call_p
    _rule: Callable[..., Any] = partial_eval.dce_rules[_call]
    partial_eval.dce_rules[_call] = lambda used_outputs, *rest: _rule(used_outputs, rest[-1])
