import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.kernels.divergence import exact_kl
from jaxrl.kernels.fused_head import fused_loss
from jaxrl.kernels.head import reference_logprobs, target_logprobs
from tests import tiny

MESHES = [{}, *[{"replica": 2, "data": 2, "tensor": 2}] * (jax.device_count() >= 8)]


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("vocab", [96, 202])
def test_logprobs_entropy_and_gradients_match_the_reference(mesh, vocab):
    rng = np.random.default_rng(0)
    hidden, table = (rng.normal(size=(rows, 16)).astype(np.float32) for rows in (1200, vocab))
    targets, cotangents = rng.integers(vocab, size=1200), tuple(rng.normal(size=(2, 1200)).astype(np.float32))
    needed = rng.random(1200) < np.repeat([0.9, 0, 0.2, 1], 300)  # shards with unequal work, and with none

    def results(head):
        out, pull = jax.vjp(head, hidden, table)
        return out, pull(cotangents)

    wanted = results(lambda *x: tuple(needed * y for y in reference_logprobs(*x, targets, 0.7)))
    got = jax.jit(lambda: results(lambda *x: target_logprobs(*x, targets, needed, 0.7, tiny.layout(**mesh))))()
    tiny.assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize(("mesh", "caps"), [({}, (None, None)), (MESHES[-1], (3.0, 5.0))])
def test_each_token_is_scored_at_its_own_temperature_after_any_soft_cap(mesh, caps):
    rng = np.random.default_rng(0)
    hidden, table, other_hidden, other_table = (rng.normal(size=(n, 16)).astype(np.float32) for n in (1200, 96) * 2)
    targets = rng.integers(96, size=1200)
    needed = rng.random(1200) < np.repeat([0.9, 0, 0.2, 1], 300)
    temperatures = rng.uniform(0.5, 2, 1200).astype(np.float32)
    cotangents = tuple(rng.normal(size=(3, 1200)).astype(np.float32))
    layout = tiny.layout(**mesh)

    def log_softmax(logits, cap):
        return jax.nn.log_softmax((jnp.tanh(logits / cap) * cap if cap else logits) / temperatures[:, None])

    def plain(hidden, table):
        logprobs = log_softmax(hidden @ table.T, caps[0])
        other = log_softmax(other_hidden @ other_table.T, caps[1])
        entropy = -(jnp.exp(logprobs) * logprobs).sum(1)
        kl = (jnp.exp(logprobs) * (logprobs - other)).sum(1)
        return needed * logprobs[np.arange(1200), targets], needed * entropy, needed * kl

    def tiled(hidden, table):
        other = (jnp.array(other_hidden), jnp.array(other_table))
        kl = exact_kl((hidden, table), other, needed, temperatures, layout, softcaps=caps)
        return *target_logprobs(hidden, table, targets, needed, temperatures, layout, softcap=caps[0]), kl

    def results(head):
        out, pull = jax.vjp(head, hidden, table)
        return out, pull(cotangents)

    tiny.assert_close(jax.jit(lambda: results(tiled))(), jax.jit(lambda: results(plain))(), 1e-5)


@pytest.mark.parametrize(("mesh", "cap"), [({}, None), (MESHES[-1], 3.0)])
def test_the_fused_loss_and_its_gradients_match_the_reference(mesh, cap):
    rng = np.random.default_rng(0)
    hidden, table = (rng.normal(size=(rows, 16)).astype(np.float32) for rows in (1200, 202))
    targets = rng.integers(202, size=1200)
    needed = rng.random(1200) < np.repeat([0.9, 0, 0.2, 1], 300)
    temperatures = rng.uniform(0.5, 2, 1200).astype(np.float32)
    advantages = needed * rng.normal(size=1200).astype(np.float32)

    def loss(logprobs, entropy, advantages, bonus):
        return (advantages * (jnp.exp(logprobs) + bonus * entropy)).sum()

    def plain(hidden, table):
        logprobs, entropy = reference_logprobs(hidden, table, targets, temperatures[:, None], cap)
        return 3 * loss(logprobs, entropy, advantages, 0.1), (needed * logprobs, needed * entropy)

    def fused(hidden, table):
        head = (hidden, table, *map(jnp.asarray, (targets, needed, temperatures)), tiny.layout(**mesh))
        total, *per_token = fused_loss(loss, jnp.asarray(advantages), jnp.float32(0.1), *head, softcap=cap)
        return 3 * total, tuple(per_token)

    got, wanted = (jax.jit(jax.value_and_grad(each, (0, 1), has_aux=True)) for each in (fused, plain))
    tiny.assert_close(got(hidden, table), wanted(hidden, table), 5e-5)
    assert got.lower(hidden, table).as_text().count("dot_general") == 3


def test_the_backward_pass_holds_far_less_than_tokens_by_vocabulary():
    tokens, vocab, layout = 8192, 65536, tiny.layout()

    def loss(hidden, table, targets):
        return target_logprobs(hidden, table, targets, targets > 0, 1.0, layout)[0].sum()

    shapes = [jax.ShapeDtypeStruct((rows, 32), jnp.float32) for rows in (tokens, vocab)]
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes, jax.ShapeDtypeStruct((tokens,), jnp.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * tokens * vocab / 10
