"""Tries a model's fused GPU kernels on small arrays, beside the plain ones, before any weight is read."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.config import MeshConfig
from jaxrl.errors import UserError
from jaxrl.kernels.attention import packed_attention
from jaxrl.kernels.gpu_libraries import uses_tokamax
from jaxrl.kernels.grouped import grouped_matmul
from jaxrl.kernels.linear.delta_rule import cached_delta_rule
from jaxrl.kernels.paged.attention import PagedAttention
from jaxrl.kernels.paged.types import PagedBatch
from jaxrl.models.architecture import Architecture
from jaxrl.models.parts.attention import AttentionSpec
from jaxrl.models.parts.delta_net import DeltaNetSpec
from jaxrl.models.parts.latent_attention import LatentAttentionSpec
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.mesh import build_mesh
from jaxrl.parallel.sharding import Layout

log = logging.getLogger("jaxrl")

_TOLERANCE = 0.05  # of an array's largest entry. Rounding to bfloat16 gives about a tenth of this
_TOKENS = 256
_SLOTS = 2
_PAGE_SIZE = 32
_LENGTHS = (70, 1)  # of the sequences that are decoded
_PAGES = 3  # of each
_GROUP_SIZES = (150, 0, 3)


class _Trial(NamedTuple):
    kernel: str
    run: Callable[..., Any]  # takes a layout, and an array of each shape
    shapes: tuple[tuple[int, ...], ...]


def check_training_kernels(model: Transformer, *others: Transformer | None) -> None:
    """Raises UserError if one cannot start on this host's GPU, or gives a wrong result. `others` share the layout."""
    trials = (trial for each in (model, *others) if each for trial in _training_trials(each.arch, model.layout))
    _check("training", trials, model.layout)


def check_sampling_kernels(model: Transformer) -> None:
    """The same, for the embedded sampler."""
    _check("sampling", _sampling_trials(model.arch, model.layout), replace(model.layout, for_sampling=True))


def _check(purpose: str, trials: Iterator[_Trial], layout: Layout) -> None:
    if not layout.fused_on_gpu:
        if layout.platform == "gpu":
            log.info("GPU kernels for %s: plain XLA.", purpose)
        return
    device = jax.local_devices()[0]
    fused = replace(layout, mesh=build_mesh(MeshConfig(), {}, [device]))
    distinct = {(trial.kernel, trial.shapes): trial for trial in trials}.values()
    for trial in distinct:
        if fault := _fault(trial, fused):
            raise UserError(
                f"The fused kernel for {trial.kernel} fails on this {device.device_kind}. "
                f"Set model.gpu_kernels=xla to use the plain kernels, which are slower. {fault}"
            )
    names = ", ".join(dict.fromkeys(trial.kernel for trial in distinct))
    log.info("GPU kernels for %s: %s.", purpose, f"fused, and checked, for {names}" if names else "plain XLA")


def _fault(trial: _Trial, layout: Layout) -> str:
    """What is wrong with the fused kernel, or ""."""
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32).astype(layout.dtype) for shape in trial.shapes]

    def results(layout: Layout) -> list[np.ndarray]:
        return [np.asarray(x, np.float32) for x in jax.tree.leaves(jax.jit(partial(trial.run, layout))(*arrays))]

    plain = results(replace(layout, fused_on_gpu=False))  # first, since a kernel's fault can leave the GPU unusable
    try:
        fused = results(layout)
    except Exception as error:  # An import, three compilers and the driver each have errors of their own.
        return f"It could not start: {type(error).__name__}: {error}"
    worst = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in zip(fused, plain, strict=True)])
    return "" if worst <= _TOLERANCE else f"Its result differs from theirs by {worst:.0%}."


def _training_trials(arch: Architecture, layout: Layout) -> Iterator[_Trial]:
    for mixer in arch.mixers:
        if isinstance(mixer, AttentionSpec):
            heads, kv_heads = mixer.heads // mixer.kv_heads, 1
            dim = value_dim = mixer.head_dim
        elif isinstance(mixer, LatentAttentionSpec):
            heads, kv_heads = 2, 2
            dim, value_dim = mixer.plain_dim + mixer.rotary_dim, mixer.value_dim
        else:
            continue
        shapes = ((_TOKENS, heads, dim), (_TOKENS, kv_heads, dim), (_TOKENS, kv_heads, value_dim))
        if uses_tokamax(layout, dim, value_dim):
            yield _Trial("attention", partial(_with_gradients, _attend), shapes)
    if uses_tokamax(layout):
        for arrays in _expert_shapes(arch, layout):
            yield _Trial("experts", partial(_with_gradients, _multiply), arrays)


def _sampling_trials(arch: Architecture, layout: Layout) -> Iterator[_Trial]:
    for mixer in arch.mixers:
        if isinstance(mixer, AttentionSpec):
            pages = (1, _SLOTS * _PAGES, _PAGE_SIZE, mixer.head_dim)
            queries = (_SLOTS, mixer.heads // mixer.kv_heads, mixer.head_dim)
            yield _Trial("paged attention", _decode, (queries, pages, pages))
        elif isinstance(mixer, LatentAttentionSpec):
            width = mixer.latent_rank + mixer.rotary_dim
            latents = ((_SLOTS, mixer.heads, width), (_SLOTS, width), (1, _SLOTS * _PAGES, _PAGE_SIZE, width))
            yield _Trial("latent attention", partial(_decode_latents, mixer.latent_rank), latents)
        elif isinstance(mixer, DeltaNetSpec):
            keys = (_SLOTS, 2, mixer.key_dim)
            tokens = (keys, keys, (_SLOTS, 2, mixer.value_dim), (_SLOTS, 2))
            yield _Trial("the delta rule", _update_states, (*tokens, (*keys, mixer.value_dim)))
    for shapes in _expert_shapes(arch, layout):
        yield _Trial("experts", _multiply, shapes)


def _expert_shapes(arch: Architecture, layout: Layout) -> Iterator[tuple[tuple[int, ...], ...]]:
    """The rows and the weights of an expert's first matmul. Its gradient has the shape of the second."""
    for number in arch.routed_layers:
        width = arch.layer_specs[number].feed_forward.width // layout.shards("mlp")
        yield (_TOKENS, arch.width), (len(_GROUP_SIZES), width, arch.width)


def _with_gradients(run: Callable[..., Array], layout: Layout, *arrays: Array) -> tuple[Array, ...]:
    out, pull = jax.vjp(partial(run, layout), *arrays)
    return out, *pull(out)


def _attend(layout: Layout, q: Array, k: Array, v: Array) -> Array:
    """A prompt, and two responses that share it."""
    visible_until = jnp.asarray(np.repeat([_TOKENS - 1, 149, _TOKENS - 1], [50, 100, _TOKENS - 150]), jnp.int32)
    return packed_attention(q, k, v, visible_until, layout)


def _multiply(layout: Layout, rows: Array, weights: Array) -> Array:
    return grouped_matmul(rows, weights, jnp.int32(_GROUP_SIZES), layout)


def _decode(layout: Layout, queries: Array, keys: Array, values: Array) -> Array:
    cache = {"keys": keys, "values": values}
    return PagedAttention(_last_tokens(), cache, layout).read(queries, cache, kv_heads=1)


def _decode_latents(value_dim: int, layout: Layout, queries: Array, new: Array, stored: Array) -> Array:
    cache = {"latents": stored}
    attention = PagedAttention(_last_tokens(), cache, layout)
    return attention.latent(queries, new, cache, value_dim=value_dim, scale=new.shape[1] ** -0.5)[0]


def _update_states(layout: Layout, q: Array, k: Array, v: Array, gates: Array, states: Array) -> tuple[Array, Array]:
    return cached_delta_rule(q, k, v, -jnp.abs(gates), gates, _last_tokens(), states.astype(jnp.float32), layout)


def _last_tokens() -> PagedBatch:
    slots = jnp.arange(_SLOTS)
    return PagedBatch(
        tokens=slots,
        positions=jnp.int32(_LENGTHS) - 1,
        slots=slots,
        live=slots >= 0,
        page_tables=jnp.arange(_SLOTS * _PAGES)[::-1].reshape(_SLOTS, _PAGES),
        states=slots,
        shared_pages=jnp.zeros_like(slots),
    )
