import jax
import numpy as np
import pytest

from jaxrl.models import weights
from jaxrl.models.families import read_architecture
from jaxrl.models.pattern import find_stages
from jaxrl.models.transformer import Rows, Transformer
from tests import tiny, tiny_families


@pytest.mark.parametrize(
    ("layers", "stages"),
    [
        ("a", [(0, 1, 1)]),
        ("a" * 94, [(0, 1, 94)]),
        ("ddd" + "e" * 58, [(0, 1, 3), (3, 1, 58)]),  # DeepSeek-V3
        ("sf" * 18, [(0, 2, 18)]),  # gpt-oss
        ("lllf" * 15, [(0, 4, 15)]),  # Qwen3.5
        ("sssssf" * 10 + "ss", [(0, 6, 10), (60, 1, 2)]),  # Gemma 3 27B
        ("sssssf" * 3, [(0, 6, 3)]),  # Gemma 3 270M
        (
            "ssssf" * 2 + "sssSF" + "ttttg" * 4,  # Gemma 4 E2B, where S and F lend their keys to t and g
            [(0, 1, 4), (4, 1, 1), (5, 1, 4), (9, 1, 1), (10, 1, 3), (13, 1, 1), (14, 1, 1), (15, 5, 4)],
        ),
    ],
)
def test_published_models_keep_the_stages_that_their_checkpoints_are_named_by(layers, stages):
    assert find_stages(layers) == stages


def test_any_layers_are_each_in_one_stack_of_their_own_kind():
    rng = np.random.default_rng(0)
    for _ in range(200):
        layers = rng.integers(rng.integers(1, 4), size=rng.integers(1, 14)).tolist()
        stacks = [stack for stage in find_stages(layers) for stack in stage.stacks]
        assert sorted(layer for stack in stacks for layer in stack) == list(range(len(layers)))
        assert all(len({layers[layer] for layer in stack}) == 1 for stack in stacks)


def test_the_gradients_program_does_not_grow_with_depth():
    def lines(repeats):
        config = tiny_families.CASES["gemma3"]
        layer_types = config["layer_types"][:2] * repeats + config["layer_types"][:1]
        arch = read_architecture(config | {"layer_types": layer_types, "num_hidden_layers": len(layer_types)})
        model = Transformer(arch, tiny.layout())
        rows = Rows(np.zeros(128, np.int32), np.arange(128), np.full(128, 127))
        gradient = jax.jit(jax.grad(lambda params: model.hidden(params, rows)[0].sum()))
        return gradient.lower(weights.describe(model, model.weights)).as_text().count("\n")

    assert lines(20) == lines(3)


def test_the_forward_pass_never_holds_a_gradients_slot():
    """Barriers stand between the layers of a period. One that held a slot would allocate a whole copy of the layers."""
    config = tiny_families.CASES["gemma3"]
    layer_types = config["layer_types"][:2] * 32
    sizes = {"layer_types": layer_types, "num_hidden_layers": len(layer_types), "intermediate_size": 2048}
    model = Transformer(read_architecture(config | sizes), tiny.layout())
    rows = Rows(np.zeros(128, np.int32), np.arange(128), np.full(128, 127))

    def gradients(params, totals):
        return model.add_gradients(lambda params: (model.hidden(params, rows)[0].sum(), None), params, totals)

    params = weights.describe(model, model.weights)
    memory = jax.jit(gradients, donate_argnums=1).lower(params, params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 2
