"""What crosses between two slices, read from the compiled step."""

import math
import re

import jax
import numpy as np
import pytest

from jaxrl.flags import load_config
from jaxrl.models.families import read_architecture
from jaxrl.planning import shapes, tracing
from tests import tiny

COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


def groups_of(line):
    """The devices of each group of a collective, in any of the ways that XLA prints them."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", line):
        return [list(map(int, group.split(","))) for group in re.findall(r"\{([\d,]+)\}", listed[1])]
    if iota := re.search(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", line):
        shape, sizes, order = (text and list(map(int, text.split(","))) for text in iota.groups())
        return np.arange(math.prod(sizes)).reshape(sizes).transpose(order).reshape(shape)
    mesh = re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", line)
    assert mesh and ":" not in mesh[3], line
    axes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", mesh[1])}
    devices = np.arange(math.prod(axes.values()))
    if mesh[2]:
        sizes, order = re.fullmatch(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", mesh[2]).groups()
        devices = devices.reshape(eval(f"[{sizes}]")).transpose(order and eval(f"[{order}]"))
    used = [list(axes).index(name) for name in re.findall(r"'(.*?)'", mesh[3])]
    grid = np.moveaxis(devices.reshape(list(axes.values())), used, range(-len(used), 0))
    return grid.reshape(-1, math.prod(grid.shape[-len(used) :]))


def crossing_values(program, devices_per_slice):
    """How many values a device sends across slices inside loops, and how many outside."""
    computations = dict(re.findall(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", program, re.M | re.S))
    in_loops = set()
    reached = re.findall(r"(?:body|condition)=%([\w.-]+)", program)
    while reached:
        in_loops.add(name := reached.pop())
        reached += (set(re.findall(r"%([\w.-]+)", computations[name])) & computations.keys()) - in_loops
    values = {True: 0, False: 0}
    for name, text in computations.items():
        for line in text.splitlines():
            found = COLLECTIVE.search(line)
            if found and any(len({device // devices_per_slice for device in group}) > 1 for group in groups_of(line)):
                arrays = re.findall(r"\w\[([\d,]*)\]", found[1])
                values[name in in_loops] += sum(math.prod(map(int, filter(None, dims.split(",")))) for dims in arrays)
    return values[True], values[False]


@pytest.mark.skipif(jax.device_count() < 16, reason="needs 16 devices")
def test_only_the_summed_gradient_crosses_and_only_once():
    settings = {"mesh.replica": 2, "mesh.expert": 2, "mesh.context": 2, "memory.tokens_per_device": 256}
    settings |= {"kl.coef": 0.1, "kl.estimator": "exact", "memory.offload_frozen": True, "rollout.max_new_tokens": 300}
    config = load_config("ppo", [f"--config.{key}={value}" for key, value in settings.items()])
    model = shapes.build_model(config, read_architecture(tiny.hf_config("qwen3_moe")), jax.devices())
    packing = shapes.packing_spec(config, model, 100)
    assert packing.capacity > 1
    program = tracing.trace_train_step(model, config, packing).lower().compile().as_text()

    in_loops, outside = crossing_values(program, devices_per_slice=8)
    shards = [model.layout.sharding(*weight.axes).shard_shape(weight.shape) for weight in model.weights.values()]
    assert in_loops == 0
    assert 1.5 < outside / sum(map(math.prod, shards)) < 2.2  # the policy's, and the critic's, which has no head
    assert crossing_values(program, devices_per_slice=2)[0] > 0, "the check should see the collectives within a slice"
