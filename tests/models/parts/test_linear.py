import pytest

from jaxrl.config import ModelConfig
from jaxrl.errors import UserError
from jaxrl.models.parts.weight import Lora
from jaxrl.models.transformer import Transformer
from tests import tiny, tiny_deepseek, tiny_families


def adapted(base, *modules):
    model = Transformer(base.arch, base.layout, Lora.of(ModelConfig(lora_rank=2, lora_modules=modules)))
    return {name.removeprefix("layers.").removesuffix(".lora_a") for name in model.weights if name.endswith("lora_a")}


def test_adapters_go_to_the_modules_whose_paths_end_with_a_name():
    base = tiny.model()
    assert adapted(base, "q_proj", "mlp.up_proj") == {"self_attn.q_proj", "mlp.up_proj"}
    assert len(adapted(base)) == 7


@pytest.mark.parametrize("name", ["proj", "self_attn", "lm_head", "input_layernorm"])
def test_a_name_that_matches_no_projection_is_refused_with_the_choices(name):
    with pytest.raises(UserError, match=rf"model.lora_modules has '{name}'.*mlp.down_proj, .*self_attn.v_proj"):
        adapted(tiny.model(), "q_proj", name)


def test_a_fused_modules_name_stands_for_its_parts_in_the_layers_that_have_it():
    found = adapted(tiny_families.model("qwen3_5"), "in_proj_qkv", "o_proj")
    assert found == {*(f"from0.linear_attn.in_proj_{part}" for part in "qkv"), "from1.self_attn.o_proj"}


def test_a_projection_that_no_gradient_reaches_gets_no_adapter():
    assert adapted(tiny_deepseek.model(), "wq_b") == {"self_attn.wq_b"}
