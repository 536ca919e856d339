from collections import Counter

import numpy as np

from jaxrl.samplers.embedded.request import Request
from jaxrl.samplers.embedded.router import Router
from jaxrl.samplers.types import Sampling


def groups(count, size, turn=0):
    keys = [(group, sample, turn) for group in range(count) for sample in range(size)]
    return [
        Request(1000 * turn + i, np.array([key[0]]), Sampling(1), key, 0, follows=key[:-1] if turn else None)
        for i, key in enumerate(keys)
    ]


def test_groups_stay_whole_and_the_rest_wait_for_the_first_shard_with_room():
    router = Router(shards=4, most_per_shard=8)
    router.add(groups(16, 4))
    assigned = router.assign(())
    assert Counter(shard for shard, _ in assigned) == dict.fromkeys(range(4), 8)
    assert len({(shard, request.key[0]) for shard, request in assigned}) == 8
    assert not router.assign(())
    for shard, request in assigned:
        if shard in (1, 2):
            router.finish(request.number)
    assert {shard for shard, _ in router.assign(short_of_pages={1})} == {2}


def test_few_groups_are_split_over_all_shards_and_later_turns_follow_their_pages():
    router = Router(shards=8, most_per_shard=64)
    router.add(groups(2, 8))
    first = router.assign(())
    assert Counter(shard for shard, _ in first) == dict.fromkeys(range(8), 2)
    for _, request in first:
        router.finish(request.number)
    router.add(reversed(groups(2, 8, turn=1)))
    second = router.assign(short_of_pages=range(8))
    assert {(shard, r.key[:2]) for shard, r in second} == {(shard, r.key[:2]) for shard, r in first}


def test_a_cancelled_request_is_withdrawn_from_its_shard_or_from_the_queue():
    router = Router(shards=1, most_per_shard=1)
    router.add(groups(3, 1))
    router.assign(())
    assert router.cancel({0, 1}) == [(0, 0)]
    assert [request.number for _, request in router.assign(())] == [2]
