import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.samplers.embedded.choice import choose_tokens

DRAWS = 40_000


def distribution(logits, temperature, top_k, top_p):
    """By sorting, in NumPy."""
    full = np.exp(logits / temperature) / np.exp(logits / temperature).sum()
    order = np.argsort(-full)[: top_k or None]
    share = full[order] / full[order].sum()
    order = order[np.cumsum(share) - share < top_p]
    kept = np.zeros_like(full)
    kept[order] = full[order]
    return full, kept / kept.sum()


def choose(logits, count, *settings):
    keys = jax.random.split(jax.random.key(0), count)
    batch = jnp.tile(logits.astype(np.float32), (count, 1))
    return jax.device_get(
        jax.jit(choose_tokens, static_argnums=5)(
            batch, keys, *(jnp.full(count, value) for value in settings), 2 * settings[1]
        )
    )


@pytest.mark.parametrize(
    "settings",
    [(1.0, 0, 1.0), (0.6, 0, 0.8), (1.5, 5, 1.0), (1.0, 6, 0.7), (1.0, 999, 1.0), (2.0, 0, 0.2), (1.0, 1, 1.0)],
)
def test_frequencies_follow_the_truncated_distribution_and_logprobs_the_whole(settings):
    logits = np.random.default_rng(0).normal(0, 1.5, 24)
    full, kept = distribution(logits, *settings)
    tokens, logprobs = choose(logits, DRAWS, *settings)
    counts = np.bincount(tokens, minlength=24)
    assert (np.abs(counts - DRAWS * kept) <= 4.5 * np.sqrt(DRAWS * kept)).all()
    np.testing.assert_allclose(logprobs, np.log(full)[tokens], atol=1e-5)


def test_temperature_zero_is_greedy():
    tokens, _ = choose(np.array([0.1, 0.3, 0.29, 0.0]), 50, 0.0, 0, 1.0)
    assert set(tokens) == {1}
