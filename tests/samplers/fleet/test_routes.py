"""Which records of routes are believed."""

import numpy as np
import pytest

from jaxrl.samplers.fleet.routes import RouteReader
from jaxrl.samplers.fleet.server import Reply, Request, Unsuitable
from jaxrl.samplers.types import Sampling
from tests import tiny_deepseek


def read(reader, routes):
    request = Request([1] * len(routes), Sampling(1), (), routes_from=0)
    return reader.read(request, Reply([1], [0.0], routes.tobytes(), "version"))


def chosen(reader, dtype=np.int32):
    scores = np.random.default_rng(0).random((9, reader.layers, reader.experts))
    return scores.argsort()[..., : reader.top_k].astype(dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32])
def test_one_repeat_is_found_between_any_two_choices(dtype):
    reader = RouteReader(layers=3, top_k=4, experts=16)
    np.testing.assert_array_equal(read(reader, chosen(reader, dtype)), chosen(reader))
    for first, second in zip(*np.triu_indices(4, 1), strict=True):
        routes = chosen(reader, dtype)
        routes[7, 2, first] = routes[7, 2, second]
        with pytest.raises(Unsuitable, match=r"repeat an expert .* in layer 2"):
            read(reader, routes)


@pytest.mark.parametrize("expert", [16, 256, -1])
def test_an_expert_that_the_model_lacks_is_refused(expert):
    reader = RouteReader(layers=3, top_k=4, experts=16)
    routes = chosen(reader)
    routes[0, 0, 0] = expert
    with pytest.raises(Unsuitable, match="the model has 16"):
        read(reader, routes)


def test_only_layers_with_a_table_of_experts_may_be_all_zeros():
    reader = RouteReader.of(tiny_deepseek.model().arch)
    routes = chosen(reader)
    routes[:, : tiny_deepseek.CONFIG["num_hash_layers"]] = 0
    np.testing.assert_array_equal(read(reader, routes), routes)
    routes[:, tiny_deepseek.CONFIG["num_hash_layers"]] = 0
    with pytest.raises(Unsuitable):
        read(reader, routes)
