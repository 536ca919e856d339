"""Speed and memory on one device, with random weights: Qwen2.5-1.5B's shapes, and Qwen3-30B-A3B's experts."""

import argparse
import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config import Config, MemoryConfig, ModelConfig, RolloutConfig
from jaxrl.hosts.remote import Remote
from jaxrl.kernels.attention import packed_attention
from jaxrl.kernels.grouped import grouped_matmul
from jaxrl.learner.learner import Learner
from jaxrl.learner.optimizer import TrainState
from jaxrl.learner.packing import pack
from jaxrl.learner.state import describe_state
from jaxrl.models import weights
from jaxrl.models.families import read_architecture
from jaxrl.models.kernel_checks import check_sampling_kernels, check_training_kernels
from jaxrl.models.transformer import Params, Transformer
from jaxrl.planning import shapes
from jaxrl.planning.sampler_size import sampler_spec
from jaxrl.rollout.types import Trajectory
from jaxrl.samplers.embedded.engine import Engine
from jaxrl.samplers.embedded.sampler import EmbeddedSampler
from jaxrl.samplers.types import Sampling, Sequence
from jaxrl.telemetry.chips import chip_of
from jaxrl.telemetry.utilization import attention_flops

QWEN = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
TINY = {"vocab_size": 512, "hidden_size": 192, "intermediate_size": 64, "num_hidden_layers": 1}
GROUP = 8  # responses to a prompt
SHRINK = 64  # how much shorter `--tiny` makes every length

Figures = dict[str, Any]


def seconds(work: Callable[[], Any], repeats: int) -> list[float]:
    """Of each call, after one that compiles."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - started)
    return times[1:]


def training(
    model: Transformer, config: Config, prompt: int, peak_tflops: float | None, repeats: int
) -> tuple[Params, Figures]:
    arch, rollout, rng = model.arch, config.rollout, np.random.default_rng(0)
    new, trajectories = rollout.max_new_tokens, []
    for _ in range(rollout.prompts_per_step * rollout.samples_per_prompt):
        ids, zeros = rng.integers(arch.vocab, size=prompt + new, dtype=np.int32), np.zeros(new, np.float32)
        trajectories.append(Trajectory((Sequence(ids[:prompt], ids[prompt:], zeros, zeros == 0, zeros, "stop"),)))
    spec = shapes.packing_spec(config, model, prompt)
    batch = pack(trajectories, rng.normal(size=len(trajectories)), spec)._replace(learning_rate=np.float32(1e-6))
    described = describe_state(model, config)
    state = TrainState(weights.random(described.params), weights.zeros(described.adam))
    learner = Learner(model, config, spec.capacity, state, {}, {})
    times = seconds(lambda: (learner.stage(batch), learner.update()), repeats)

    # Useful work only: no recomputation, and only the keys that each query sees.
    micro, in_layers = batch.micro, sum(math.prod(w.shape) for n, w in model.weights.items() if n.startswith("layers."))
    tokens = int(micro.real.sum())
    flops = 6 * (tokens * in_layers + int(micro.loss_mask.sum()) * arch.vocab * arch.width)
    flops += attention_flops(model, micro.rows.positions[micro.real])
    taken = np.median(times)
    tflops = flops / taken / 1e12
    mfu = f"{tflops / peak_tflops:.1%}" if peak_tflops else "unknown (give --peak-tflops)"
    print(f"train: {tokens / taken:,.0f} tokens/s in rows of {spec.row_length}, {tflops:.1f} TFLOP/s, MFU {mfu}")
    memory = jax.devices()[0].memory_stats()
    print(f"peak memory: {memory['peak_bytes_in_use'] / 2**30:.1f} GiB" if memory else "peak memory: not reported here")
    work = {"prompt": prompt, "new_tokens": new, "sequences": len(trajectories), "row_length": spec.row_length}
    return learner.state.params, {"seconds": times, "tokens": tokens, "flops": flops, "work": work}


def decoding(model: Transformer, config: Config, params: Params, prompt: int, new_tokens: int, repeats: int) -> Figures:
    spec = sampler_spec(config, model, prompt + new_tokens, stop_tokens=())
    sampler = EmbeddedSampler(Remote.local(Engine(model, spec, lambda: params, str)), spec)
    prompts = np.random.default_rng(0).integers(model.arch.vocab, size=(spec.slots, prompt))

    async def sample() -> None:
        await sampler.publish(0)
        requests = [sampler.generate(prompts[i // GROUP], Sampling(new_tokens), (i, 0)) for i in range(spec.slots)]
        await asyncio.gather(*requests)

    times, tokens, arch = seconds(lambda: asyncio.run(sample()), repeats), spec.slots * new_tokens, model.arch
    # For each new token, all slots read the weights once, each group its prompt, and each slot its response so far.
    in_weights = new_tokens * sum(math.prod(weight.shape) for weight in model.weights.values())
    cached_width = sum(layer.mixer.key_value_width for layer in arch.layer_specs)
    in_cache = tokens * (prompt / GROUP + (new_tokens - 1) / 2) * cached_width
    read, taken = (in_weights + in_cache) * model.layout.dtype.itemsize, np.median(times)
    needed = f"{read / taken / 1e9:,.0f} GB/s of needed reads"
    print(f"decode: {tokens / taken:,.0f} tokens/s in {spec.slots} slots, prefill included; {needed}")
    return {"seconds": times, "tokens": tokens, "bytes": read}


def attention(model: Transformer, row: int, length: int) -> None:
    """One layer over a row of equal sequences. Those are also a plain causal batch, which gives the limit."""
    (mixer,) = model.arch.mixers
    heads = (mixer.heads, mixer.kv_heads, mixer.kv_heads)
    arrays = [jax.random.normal(jax.random.key(0), (row, count, mixer.head_dim), jnp.bfloat16) for count in heads]
    visible_until = jnp.arange(row) // length * length + length - 1

    def as_a_batch(q: jax.Array, k: jax.Array, v: jax.Array, _: jax.Array) -> jax.Array:
        batch = (x.reshape(-1, length, *x.shape[1:]) for x in (q, k, v))
        return jax.nn.dot_product_attention(*batch, is_causal=True, implementation=library)

    library = "cudnn" if model.layout.platform == "gpu" else "xla"
    ways = {
        "jaxrl's": partial(packed_attention, layout=model.layout),
        "jaxrl's plain": partial(packed_attention, layout=replace(model.layout, platform="gpu", fused_on_gpu=False)),
        f"a causal batch in {library}": as_a_batch,
    }
    for name, attend in ways.items():
        both = jax.jit(jax.grad(lambda *x, f=attend: jnp.square(f(*x)).sum(), (0, 1, 2)))
        taken = np.median(seconds(partial(both, *arrays, visible_until), repeats=9))
        tflops = 6 * row * length * mixer.query_width / taken / 1e12
        print(f"attention, {row // length} x {length}, {name}: {1e3 * taken:.2f} ms, {tflops:.1f} useful TFLOP/s")


def experts(model: Transformer, rows: int, groups: int, width: int, hidden: int) -> None:
    x = jax.random.normal(jax.random.key(0), (rows, width), jnp.bfloat16)
    matrices = jax.random.normal(jax.random.key(1), (groups, hidden, width), jnp.bfloat16)
    rng = np.random.default_rng(0)
    sizes = jnp.asarray(rng.multinomial(rows, rng.dirichlet(np.full(groups, 4.0))), jnp.int32)
    ways = {
        "jaxrl's grouped matmul": partial(grouped_matmul, layout=model.layout),
        "one dense matmul of the same FLOPs": lambda x, w, _: x @ w[0].T,
        "jax.lax.ragged_dot": lambda x, w, sizes: jax.lax.ragged_dot(x, w.swapaxes(1, 2), sizes),
    }
    for name, matmul in ways.items():
        both = jax.jit(jax.grad(lambda x, w, sizes, f=matmul: jnp.square(f(x, w, sizes)).sum(), (0, 1)))
        try:
            taken = np.median(seconds(partial(both, x, matrices, sizes), repeats=9))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            print(f"experts, {name}: out of memory")
        else:
            tflops = 6 * rows * width * hidden / taken / 1e12
            print(f"experts, {name}: {1e3 * taken:.2f} ms forward and backward, {tflops:.1f} TFLOP/s")


def build(tiny: bool, remat: str = "none") -> tuple[Config, Transformer]:
    shrink = SHRINK if tiny else 1
    config = Config(
        model=ModelConfig(dtype="bfloat16"),
        rollout=RolloutConfig(max_new_tokens=1792 // shrink, slots=256 // shrink),
        memory=MemoryConfig(tokens_per_device=8192 // shrink, remat=remat),
    )
    return config, shapes.build_model(config, read_architecture(QWEN | TINY if tiny else QWEN), jax.devices()[:1])


def measure(tiny: bool, repeats: int, remat: str = "none", peak_tflops: float | None = None) -> Figures:
    """Training and decoding. The train step's `work` is what `baseline.py` takes."""
    (config, model), device, shrink = build(tiny, remat), jax.devices()[0].device_kind, SHRINK if tiny else 1
    check_training_kernels(model)
    check_sampling_kernels(model)
    chip, prompt = chip_of(device), 256 // shrink + 1
    peak_tflops = peak_tflops or (chip and chip.tflops)
    params, train = training(model, config, prompt, peak_tflops, repeats)
    train["work"]["shapes"] = QWEN | TINY if tiny else QWEN
    decode = decoding(model, config, params, prompt, 512 // shrink, repeats)
    return {"device": device, "peak_tflops": peak_tflops, "train": train, "decode": decode}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak-tflops", type=float, help="of this device in bfloat16, if it is not a known one")
    parser.add_argument("--remat", default="none")
    parser.add_argument("--kernels", action="store_true", help="time only attention and the grouped matmul")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try this script without a GPU")
    arguments = parser.parse_args()
    if not arguments.kernels:
        measure(arguments.tiny, 3, arguments.remat, arguments.peak_tflops)
        return
    shrink = SHRINK if arguments.tiny else 1
    _, model = build(arguments.tiny)
    for row, length in [(8192, 2048), (32768, 2048), (32768, 32768)]:
        attention(model, row // shrink, length // shrink)
    experts(model, 8192 * 8 // shrink, 128 // shrink, 2048 // shrink, 768 // shrink)


if __name__ == "__main__":
    main()
