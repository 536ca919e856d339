import dataclasses
import re

import jax
import pytest

from jaxrl.config import MeshConfig
from jaxrl.errors import UserError
from jaxrl.models.families import read_architecture
from jaxrl.parallel.mesh import build_mesh
from tests import tiny

DIMENSIONS = read_architecture(tiny.hf_config("qwen3_moe")).dimensions()


def test_minus_one_takes_what_is_left():
    mesh = build_mesh(MeshConfig(tensor=2, expert=4), DIMENSIONS, jax.devices())
    assert dict(mesh.shape) == {"replica": 1, "data": 2, "expert": 4, "context": 1, "tensor": 2}


@pytest.mark.parametrize(
    ("mesh", "devices", "cause"),
    [
        (MeshConfig(tensor=4), 8, r"key-value heads \(2\) is not divisible by mesh.tensor \(4\)"),
        (MeshConfig(expert=16), 16, r"experts \(8\) is not divisible by mesh.expert \(16\)"),
        (MeshConfig(context=2), 6, r"hidden size \(32\) is not divisible by mesh.data x mesh.context \(6\)"),
        (MeshConfig(tensor=3), 8, "does not divide the 8 device"),
        (MeshConfig(data=2), 8, "does not divide the 8 device"),
    ],
)
def test_a_bad_mesh_names_the_cause_and_offers_meshes_that_work(mesh, devices, cause):
    with pytest.raises(UserError, match=cause) as error:
        build_mesh(mesh, DIMENSIONS, jax.devices()[:devices])
    offers = str(error.value).splitlines()[1:]
    assert offers
    for offer in offers:
        flags = {axis: int(size) for axis, size in re.findall(r"--config.mesh.(\w+)=(\d+)", offer)}
        assert build_mesh(dataclasses.replace(mesh, **flags), DIMENSIONS, jax.devices()[:devices]).size == devices


def test_only_one_axis_may_be_free():
    with pytest.raises(UserError, match="at most one may be -1"):
        build_mesh(MeshConfig(tensor=-1), DIMENSIONS, jax.devices())
