"""Lowers the fused kernels for a GPU that is not there:  python -m tests.kernels.cuda_lowering 9.0 [CASE ...]

Triton's are compiled as far as PTX. This is a process of its own, since the tests' own Triton interprets. For each case
it prints a line of JSON, with the count of calls to Mosaic, and the shared memory of each Triton kernel.
"""

import dataclasses
import json
import sys
from functools import partial
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.flags import load_config
from jaxrl.kernels.attention import packed_attention
from jaxrl.kernels.grouped import grouped_matmul
from jaxrl.kernels.linear.delta_rule import cached_delta_rule
from jaxrl.kernels.paged.attention import PagedAttention
from jaxrl.kernels.paged.types import PagedBatch
from jaxrl.models.families import read_architecture
from jaxrl.planning import shapes, tracing
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.samplers.embedded.devices import Devices
from tests import tiny

SLOTS = 256


class Gpu(NamedTuple):
    compute_capability: str
    platform: str = "gpu"
    device_kind: str = "NVIDIA"
    core_count: int = 132


def layout(dtype="bfloat16", **changes):
    return dataclasses.replace(tiny.layout(dtype=dtype), platform="gpu", fused_on_gpu=True, **changes)


def arrays(*sizes, dtype="bfloat16"):
    return [jax.ShapeDtypeStruct(size, jnp.dtype(dtype)) for size in sizes]


def attention(dim, value_dim, window=None):
    def loss(q, k, v, sinks, until):
        return packed_attention(q, k, v, until, layout(), window=window, positions=until, sinks=sinks).sum()

    inputs = arrays((32768, 12, dim), (32768, 2, dim), (32768, 2, value_dim), (12,))
    return jax.jit(jax.grad(loss, (0, 1, 2, 3))).trace(*inputs, np.zeros(32768, np.int32))


def experts(inputs, outputs, rows=65536, for_sampling=False):
    def loss(rows, weights, sizes):
        return grouped_matmul(rows, weights, sizes, layout(for_sampling=for_sampling)).sum()

    run = loss if for_sampling else jax.value_and_grad(loss, (0, 1))
    return jax.jit(run).trace(*arrays((rows, inputs), (32, outputs, inputs)), np.zeros(32, np.int32))


def decoding_batch():
    by_slot = np.zeros(SLOTS, np.int32)
    return PagedBatch(by_slot, by_slot, by_slot, by_slot > 0, np.zeros((SLOTS, 1024), np.int32), by_slot, by_slot)


def decoding(dim, window=None, latent=None, dtype="bfloat16"):
    def run(batch, cache, queries, new, sinks):
        attend = PagedAttention(batch, cache, layout(dtype), window=window)
        if latent:
            return attend.latent(queries, new[:, 0], cache, value_dim=latent, scale=0.1)
        return attend(queries, new, new, cache, sinks=sinks)

    pages, *inputs = arrays((1, 4096, 32, dim), (SLOTS, 24, dim), (SLOTS, 1, dim), (24,), dtype=dtype)
    cache = {"latents": pages} if latent else {"keys": pages, "values": pages}
    return jax.jit(run).trace(decoding_batch(), cache, *inputs)


def delta_rule():
    keys, values = arrays((SLOTS, 16, 128), (SLOTS, 32, 128))
    gates, states = arrays((SLOTS, 32), (640, 32, 128, 128), dtype="float32")
    run = jax.jit(partial(cached_delta_rule, layout=layout()))
    return run.trace(keys, keys, values, gates, gates, decoding_batch(), states)


def mixture(**mesh):
    sizes = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 512, "num_hidden_layers": 1}
    flags = [
        "--config.model.dtype=bfloat16",
        "--config.memory.remat=attention",
        "--config.memory.tokens_per_device=512",
    ]
    config = load_config("dapo", [*flags, *(f"--config.mesh.{axis}={size}" for axis, size in mesh.items())])
    model = shapes.build_model(config, read_architecture(tiny.hf_config("qwen3_moe", **sizes)))
    return config, model.on(dataclasses.replace(model.layout, platform="gpu", fused_on_gpu=True))


def train_step():
    config, model = mixture(replica=2, expert=2, context=2, tensor=2)
    return tracing.trace_train_step(model, config, shapes.packing_spec(config, model, 100))


def sampler():
    config, model = mixture(expert=2, tensor=2)
    return Devices(model, sampler_spec(config, model, 32768, (0,))).trace_decode(8)


CASES = {
    "step": train_step,
    "sampler": sampler,
    "attention-64": partial(attention, 64, 64, window=128),
    "attention-96": partial(attention, 96, 96),
    "attention-128": partial(attention, 128, 128),
    "attention-192": partial(attention, 192, 128),
    "attention-256": partial(attention, 256, 256, window=1024),
    "experts": partial(experts, 2048, 768),
    "experts-2880": partial(experts, 2880, 2880),
    "experts-sampling": partial(experts, 2880, 2880, rows=2048, for_sampling=True),
    "decoding-64": partial(decoding, 64, window=128),
    "decoding-256": partial(decoding, 256, window=1024),
    "decoding-512": partial(decoding, 512),
    "decoding-latent": partial(decoding, 576, latent=512),
    "decoding-float32": partial(decoding, 128, dtype="float32"),
    "delta-rule": delta_rule,
}


def lower(case, capability):
    from jax_triton import triton_lib

    shared_bytes = {}
    compile_kernel = triton_lib.compile_ttir_inplace

    def recorded(*arguments):
        compiled = compile_kernel(*arguments)
        shared_bytes[compiled.name] = max(compiled.shared_mem_bytes, shared_bytes.get(compiled.name, 0))
        return compiled

    with (
        mock.patch("jax.extend.backend.get_default_device", lambda: Gpu(capability)),
        mock.patch("jaxlib.gpu_triton.get_compute_capability", lambda _: int(capability.replace(".", ""))),
        mock.patch("jaxrl.kernels.gpu.attention.generation", lambda: int(float(capability))),
        mock.patch("jaxrl.kernels.gpu.ragged_dot.generation", lambda: int(float(capability))),
        mock.patch.object(triton_lib, "compile_ttir_inplace", recorded),
    ):
        program = CASES[case]().lower(lowering_platforms=("cuda",)).as_text()
    lines = program.splitlines()
    return {
        "case": case,
        "mosaic_calls": sum("custom_call @mosaic_gpu" in line for line in lines),
        "triton_shared_bytes": shared_bytes,
        "in_place": any("custom_call @triton" in line and "output_operand_alias<" in line for line in lines),
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 16)
    for name in sys.argv[2:] or CASES:
        print(json.dumps(lower(name, sys.argv[1])), flush=True)
