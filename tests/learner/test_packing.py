import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.learner.packing import PackingSpec, computed_tokens, pack
from jaxrl.parallel.sharding import row_order
from tests import tiny

GROUPS = st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, 35), min_size=1, max_size=6)), max_size=6)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(GROUPS, st.sampled_from([64, 96, 256]), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_every_response_token_is_trained_once_and_sees_exactly_its_own_past(shapes, row_length, rows, context, share):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(1000, size=length) for length, _ in shapes]
    made = [
        tiny.trajectory(p, rng.integers(1000, size=n)) for p, (_, ns) in zip(prompts, shapes, strict=True) for n in ns
    ]
    spec = PackingSpec(row_length, rows, row_order(row_length, context), max(1, len(made)), 65, 1000, share)
    short_length = row_length // 2
    spec = dataclasses.replace(spec, context=context, short_order=row_order(short_length, context))
    batch = pack(made, np.ones(len(made)), spec)
    assert max(1, batch.count) == len(batch.micro.targets) <= spec.capacity

    micro, natural = batch.micro, np.argsort(row_order(row_length, context))
    fields = (*micro.rows[:3], micro.targets, micro.loss_mask, micro.trajectory)

    def natural_rows(field):
        by_row = field.reshape(-1, row_length)
        if not batch.cut_tokens:
            return by_row[:, natural]
        short = by_row[-rows:].reshape(rows, context, -1)[..., : short_length // context].reshape(rows, -1)
        return [*by_row[:-rows, natural], *short[:, np.argsort(spec.short_order)]]

    assert computed_tokens(batch) == sum(map(len, natural_rows(micro.real))) * bool(made)
    seen = []
    for tokens, positions, until, targets, mask, ids in zip(*map(natural_rows, fields), strict=True):
        for place in np.flatnonzero(mask):
            visible = np.flatnonzero(until[: place + 1] >= place)
            (sequence,) = made[ids[place]].sequences
            whole = [*sequence.prompt, *sequence.response]
            assert [*tokens[visible], targets[place]] == whole[: len(visible) + 1]
            assert positions[visible].tolist() == list(range(len(visible)))
            seen.append((ids[place], len(visible) - len(sequence.prompt)))
    assert sorted(seen) == [(i, t) for i, trajectory in enumerate(made) for t in range(trajectory.length)]


def test_a_prompt_appears_once_unless_its_group_outgrows_a_row():
    made = [tiny.trajectory(range(21), [5] * 10)] * 8
    assert pack(made, np.ones(8), PackingSpec(128, 1, None, 8, 31, 96)).micro.real.sum() == 20 + 80
    assert pack(made, np.ones(8), PackingSpec(64, 1, None, 8, 31, 96)).micro.real.sum() == 2 * 20 + 80


def test_groups_mix_in_rows_where_that_saves_a_micro_batch():
    # Group by group, the short responses share a row, and each long one is left alone in its own.
    shapes = (([1, 2], (19, 19, 19)), ([3, 4], (43,)), ([5, 6], (43,)), ([7, 8], (43,)))
    made = [tiny.trajectory(prompt, [9] * n) for prompt, lengths in shapes for n in lengths]
    batch = pack(made, np.ones(6), PackingSpec(64, 1, None, 6, 45, 96))
    assert batch.count == 3 and batch.micro.real.all()


def test_the_last_micro_batch_is_short_only_in_place_of_a_full_one():
    spec = PackingSpec(64, 1, None, 8, 65, 96, short_order=np.arange(24))

    def computed(*lengths):
        batch = pack([tiny.trajectory([i], [9] * n) for i, n in enumerate(lengths)], np.ones(len(lengths)), spec)
        return batch.count, computed_tokens(batch)

    assert computed(40, 24, 20) == (2, 64 + 24)
    assert computed(12, 12) == (1, 24)
    assert computed(20, 20) == (1, 64)
    assert computed(50, 30) == (2, 128)


@pytest.mark.parametrize("short_order", [None, np.arange(16), np.arange(24)])
def test_rows_are_filled_exactly_where_best_fit_needs_one_more(short_order):
    made = [tiny.trajectory([i], [9] * n) for i, n in enumerate((28, 24, 20, 20, 18, 18))]  # 28 + 24 leaves no room
    assert pack(made, np.ones(6), PackingSpec(64, 1, None, 6, 29, 96, short_order=short_order)).micro.real.all()


def test_the_end_token_is_trained_though_it_equals_the_padding_id():
    micro = pack([tiny.trajectory([4, 5], [6, tiny.EOS])], [1], PackingSpec(8, 1, None, 1, 4, 96)).micro
    assert micro.targets[micro.loss_mask].tolist() == [6, tiny.EOS]


def test_no_advantage_leaves_the_rows_but_masking_leaves_the_divisor_too():
    made = [tiny.trajectory([1], [2] * n) for n in (3, 4, 5)]
    batch = pack(made, [1, 0, 1], PackingSpec(16, 1, None, 4, 6, 96), trained=[True, True, False])
    assert batch.micro.loss_mask.sum() == 3
    assert batch.lengths.tolist() == [3, 4, 0, 0]


def test_long_tailed_lengths_pack_tightly():
    rng = np.random.default_rng(0)
    prompts = [rng.integers(99, size=rng.integers(50, 400)) for _ in range(64)]
    made = [tiny.trajectory(p, np.ones(min(7000, int(rng.lognormal(7, 1)) + 1))) for p in prompts for _ in range(8)]
    assert pack(made, np.ones(512), PackingSpec(8192, 1, None, 512, 7400, 99)).micro.real.mean() > 0.95
