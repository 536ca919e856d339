"""Quantised checkpoints, against values worked out from their bits one at a time."""

import json
import struct
import tracemalloc

import jax
import numpy as np
import pytest

from jaxrl.errors import UserError
from jaxrl.models import weights
from jaxrl.models.checkpoints.reader import HFCheckpoint
from tests import tiny_deepseek

BLOCK = (12, 20)  # divides no matrix
QUANTISED = {
    "moe_intermediate_size": 96,
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK},
}
DENSE, EXPERTS = "layers.self_attn.wq_b.weight", "layers.mlp.experts.down_proj.weight"


def write(folder, tensors, changes=QUANTISED):
    """`tensors` holds pairs of a safetensors type and an array of its bytes."""
    header, end = {}, 0
    for name, (kind, array) in tensors.items():
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [end, end := end + array.nbytes]}
    text = json.dumps(header).encode()
    data = b"".join(array.tobytes() for _, array in tensors.values())
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(tiny_deepseek.CONFIG | changes))
    return HFCheckpoint(str(folder))


def e4m3(byte):
    exponent, mantissa = byte >> 3 & 15, byte & 7
    return (-1.0) ** (byte >> 7) * ((1 + mantissa / 8) * 2.0 ** (exponent - 7) if exponent else mantissa * 2.0**-9)


def e2m1(nibble):
    exponent, mantissa = nibble >> 1 & 3, nibble & 1
    return (-1.0) ** (nibble >> 3) * ((1 + mantissa / 2) * 2.0 ** (exponent - 1) if exponent else mantissa / 2)


def rounded_bits(value):
    """To float32, then to the nearest bfloat16, ties to even; as the bits of a float32."""
    (bits,) = struct.unpack("<I", struct.pack("<f", value))
    return (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000


def fp8(rng, shape, float_scales):
    codes = rng.permutation(np.resize([b for b in range(256) if b & 127 != 127], shape).astype(np.uint8))
    blocks = (-(-shape[0] // BLOCK[0]), -(-shape[1] // BLOCK[1]))
    scales = rng.random(blocks, np.float32) if float_scales else rng.integers(100, 140, blocks, np.uint8)
    bits = np.zeros(shape, np.uint32)
    for i, j in np.ndindex(shape):
        scale = scales[i // BLOCK[0], j // BLOCK[1]].item()
        bits[i, j] = rounded_bits(e4m3(int(codes[i, j])) * (scale if float_scales else 2.0 ** (scale - 127)))
    return ("F8_E4M3", codes), ("F32" if float_scales else "F8_E8M0", scales), bits


def mxfp4(rng, shape):
    codes = rng.integers(256, size=(shape[0], shape[1] // 2), dtype=np.uint8)
    scales, bits = rng.integers(2, 250, (shape[0], shape[1] // 32), np.uint8), np.zeros(shape, np.uint32)
    for i, j in np.ndindex(shape):
        nibble = int(codes[i, j // 2]) >> 4 * (j % 2) & 15
        bits[i, j] = rounded_bits(e2m1(nibble) * 2.0 ** (int(scales[i, j // 32]) - 127))
    return ("I8", codes), ("F8_E8M0", scales), bits


@pytest.fixture(scope="module")
def checkpoint():
    return tensors_and_bits()


def tensors_and_bits():
    """All tensors, and the bits of the two stacks that are quantised."""
    model, rng = tiny_deepseek.model(QUANTISED), np.random.default_rng(0)
    plain = tiny_deepseek.tensors(model, tiny_deepseek.values(model))
    tensors = {name: ("F32" if x.dtype == np.float32 else "I32", x) for name, x in plain.items()}
    bits = {name: np.zeros(model.weights[name].shape, np.uint32) for name in (DENSE, EXPERTS)}
    for layer in range(4):
        name, scale = f"layers.{layer}.attn.wq_b", ("scale", "weight_scale_inv")[layer % 2]
        tensors[f"{name}.weight"], tensors[f"{name}.{scale}"], bits[DENSE][layer] = fp8(rng, (64, 16), layer % 2)
        for expert in range(8):
            name = f"layers.{layer}.ffn.experts.{expert}.w2"
            made = fp8(rng, (32, 96), True) if layer == 3 else mxfp4(rng, (32, 96))
            tensors[f"{name}.weight"], tensors[f"{name}.scale"], bits[EXPERTS][layer, expert] = made
    return tensors, bits


def test_values_match_bit_for_bit_wherever_a_shard_cuts(checkpoint, tmp_path):
    (tensors, bits), model = checkpoint, tiny_deepseek.model(QUANTISED, data=2, expert=2, tensor=2)
    pretrained = write(tmp_path, tensors)
    pretrained.check(model.weights)
    for name, loaded in weights.load(model, pretrained, weights.describe(model, bits)).items():
        np.testing.assert_array_equal(np.asarray(loaded).view(np.uint32), bits[name])
    part = np.s_[1:4, 2:5, 11:26, 19:67]
    odd = pretrained.read(EXPERTS, model.weights[EXPERTS], part, np.float32)
    np.testing.assert_array_equal(odd.view(np.uint32), bits[EXPERTS][part])


def test_quantised_stacks_of_transformers_load(checkpoint, tmp_path):
    (tensors, bits), model = checkpoint, tiny_deepseek.model(QUANTISED)
    stacked = {}
    for native, suffix in (("weight", ""), ("scale", "_scale_inv")):
        kinds, parts = zip(*(tensors[f"layers.0.ffn.experts.{e}.w2.{native}"] for e in range(8)), strict=True)
        stacked[f"model.layers.0.mlp.experts.down_proj{suffix}"] = (kinds[0], np.stack(parts))
    got = write(tmp_path, stacked).read(EXPERTS, model.weights[EXPERTS], np.s_[:1, :, :, :], np.float32)
    np.testing.assert_array_equal(got.view(np.uint32), bits[EXPERTS][:1])


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("layers.3.attn.indexer.compressor.ape", None, "is missing"),
        ("layers.2.ffn.experts.7.w2.scale", None, "is missing"),
        ("layers.0.attn.wq_b.scale", ("F32", np.ones((1, 1), np.float32)), r"has shape \(1, 1\).*\(6, 1\)"),
        ("layers.0.attn.wq_b.scale", ("I32", np.ones((6, 1), np.int32)), "has the unsupported type I32"),
        ("layers.0.attn.wq_b.weight", ("F8_E5M2", np.ones((64, 16), np.uint8)), "has the unsupported type F8_E5M2"),
        ("layers.1.ffn.gate.tid2eid", ("I64", np.full((96, 2), 8)), "names an expert"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(checkpoint, tmp_path, name, replacement, message):
    tensors = {key: value for key, value in (checkpoint[0] | {name: replacement}).items() if value}
    with pytest.raises(UserError, match=f"{name} {message}"):
        write(tmp_path, tensors).check(tiny_deepseek.model(QUANTISED).weights)


def test_the_host_holds_about_one_shard(tmp_path, monkeypatch):
    changes = QUANTISED | {"hidden_size": 1024, "moe_intermediate_size": 1024}
    codes, scales = ("I8", np.full((1024, 512), 0x42, np.uint8)), ("F8_E8M0", np.full((1024, 32), 128, np.uint8))
    names = [f"layers.{layer}.ffn.experts.{expert}.w2" for layer, expert in np.ndindex(4, 8)]
    tensors = {f"{n}.weight": codes for n in names} | {f"{n}.scale": scales for n in names}
    pretrained, model = write(tmp_path, tensors, changes), tiny_deepseek.model(changes, expert=2)
    # A CPU device may keep the host's own buffer, where an accelerator takes a copy.
    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *args: [x.copy() for x in put(*args)])
    tracemalloc.start()
    try:
        loaded = weights.load(model, pretrained, weights.describe(model, [EXPERTS]))[EXPERTS]
        peak = tracemalloc.get_traced_memory()[1] / (loaded.nbytes / 2)
    finally:
        tracemalloc.stop()
    print(f"peak {peak:.2f} shards")
    assert 1 <= peak < 1.25
    np.testing.assert_array_equal(np.asarray(loaded)[3, 7, -1, -2:], [2, 4])
