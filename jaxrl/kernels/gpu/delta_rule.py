"""One token of the gated delta rule, in Triton. It updates each state where it lies. tokamax has this only for TPU."""

import jax
import jax_triton
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

_COLUMNS = 32  # of a state, in one program


def update(
    states: Float[Array, "states heads key_dim value_dim"],
    places: Int[Array, " slots"],
    q: Float[Array, "slots heads key_dim"],
    k: Float[Array, "slots heads key_dim"],
    v: Float[Array, "slots heads value_dim"],
    decay: Float[Array, "slots heads"],
    beta: Float[Array, "slots heads"],
) -> tuple[Float[Array, "slots heads value_dim"], Float[Array, "states heads key_dim value_dim"]]:
    """`places` has each slot's state, or -1 for an idle slot, whose output is left unwritten."""
    _, heads, key_dim, value_dim = states.shape
    in_place = jax.new_ref(states)
    out = jax_triton.triton_call(
        in_place,
        places,
        q,
        k,
        v,
        decay,
        beta,
        kernel=_update_columns,
        out_type=jax.ShapeDtypeStruct(v.shape, v.dtype),
        grid=(len(places), heads, triton.cdiv(value_dim, _COLUMNS)),
        name="delta_rule_decoding",
        num_stages=1,
        heads=heads,
        key_dim=key_dim,
        value_dim=value_dim,
        height=triton.next_power_of_2(key_dim),
        width=_COLUMNS,
    )
    return out, jax.freeze(in_place)


@triton.jit
def _update_columns(
    states: tl.tensor,
    places: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    out: tl.tensor,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    place = tl.load(places + tl.program_id(0))
    if place >= 0:
        own = tl.program_id(0) * heads + tl.program_id(1)
        row = tl.arange(0, height)[:, None]
        column = tl.program_id(2) * width + tl.arange(0, width)
        q = tl.load(queries + own * key_dim + row, row < key_dim, 0.0)
        k = tl.load(keys + own * key_dim + row, row < key_dim, 0.0)
        v = tl.load(values + own * value_dim + column, column < value_dim, 0.0)
        entries = (
            states + ((place.to(tl.int64) * heads + tl.program_id(1)) * key_dim + row) * value_dim + column[None, :]
        )
        is_entry = (row < key_dim) & (column[None, :] < value_dim)
        state = tl.load(decays + own) * tl.load(entries, is_entry, 0.0)
        state += k * (tl.load(betas + own) * (v - tl.sum(state * k, 0)))[None, :]
        tl.store(entries, state, is_entry)
        tl.store(out + own * value_dim + column, tl.sum(state * q, 0), column < value_dim)
