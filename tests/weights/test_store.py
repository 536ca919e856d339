"""The store from end to end, with the plugin's reader but no server."""

import json
import os
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore as ts

from jaxrl.errors import UserError
from jaxrl.models import weights
from jaxrl.models.checkpoints.names import stored_tensors
from jaxrl.weights.manager import StoreManager
from jaxrl.weights.publisher import Publisher
from jaxrl_sglang.store import Array, Manifest, Reader, Store, StoreError, new_version, slices
from tests import tiny, tiny_deepseek


def whole_reader(store, version):
    arrays = store.manifest(version).arrays
    return Reader(arrays, {name: {tuple((0, n) for n in (*a.stack, *a.shape))} for name, a in arrays.items()})


def tensors(reader):
    blocks = {name: block for (name, _), block in reader.blocks.items()}
    return {stored: blocks[name][index] for name, array in reader.arrays.items() for index, stored in array.tensors()}


def assert_holds(reader, model, params):
    """Bit for bit what NumPy's own cast gives."""
    wanted = {
        stored: np.asarray(params[name])[index].astype(
            params[name].dtype if weight.precise or weight.integer else model.layout.dtype
        )
        for name, weight in model.weights.items()
        for index, stored in stored_tensors(name, weight)
    }
    assert {name: x.tobytes() for name, x in tensors(reader).items()} == {n: x.tobytes() for n, x in wanted.items()}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Five versions from a sharded mixture of experts. The first and the fourth are whole."""
    model, folder = tiny.model("qwen3_moe", dtype="bfloat16", data=2, expert=2, tensor=2), tmp_path_factory.mktemp("w")
    publisher, params, made = Publisher(model, str(folder), 3, 10), tiny.params(model), []
    for step in range(5):
        made.append((publisher.publish(params, new_version(step)).result(), params))
        # Changes of every kind: none, the last bit, and the sign.
        factors = np.random.default_rng(step).choice([1, 1.004, -1], 10**5, p=[0.96, 0.03, 0.01]).astype(np.float32)
        params = {
            name: model.layout.put(np.asarray(x) * factors[: x.size].reshape(x.shape), *model.weights[name].axes)
            for name, x in params.items()
        }
    return model, folder, made


@pytest.fixture
def copy(history, tmp_path):
    return shutil.copytree(history[1], tmp_path / "store")


def test_deltas_reproduce_every_version_exactly_and_a_late_reader_catches_up(history):
    model, folder, made = history
    store, names = Store(str(folder)), [manifest.version for manifest, _ in made]
    assert [manifest.base for manifest, _ in made] == [None, names[0], names[1], None, names[3]]
    follower = whole_reader(store, names[0])
    for name, (_, params) in zip(names, made, strict=True):
        for reader in (follower, whole_reader(store, name)):
            reader.read(store, name)
            assert_holds(reader, model, params)
    assert "model.layers.1.mlp.experts.7.down_proj.weight" in tensors(follower)


def test_deepseek_keeps_its_table_and_its_layer_numbers_through_a_delta(tmp_path):
    model = tiny_deepseek.model({}, dtype="bfloat16")
    described = weights.describe(model, model.weights)
    publisher, store = Publisher(model, str(tmp_path), 3, 10), Store(str(tmp_path))
    for step in range(2):
        rng = np.random.default_rng(step)
        params = {name: rng.uniform(0, 4, like.shape).astype(like.dtype) for name, like in described.items()}
        version = publisher.publish(params, new_version(step)).result().version
    reader = whole_reader(store, version)
    reader.read(store, version)
    assert_holds(reader, model, params)
    assert "layers.0.attn.compressor.ape" not in tensors(reader) and "layers.1.attn.compressor.ape" in tensors(reader)


def test_a_follower_reads_only_the_delta(history, copy):
    model, _, made = history
    store, (first, second) = Store(str(copy)), (manifest.version for manifest, _ in made[:2])
    reader = whole_reader(store, first)
    reader.read(store, first)
    store.remove(first)
    reader.read(store, second)
    assert_holds(reader, model, made[1][1])


def test_any_zarr_reader_opens_a_whole_version(history):
    _, folder, made = history
    path = folder / made[3][0].version / "embed_tokens.weight"
    found = ts.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result().read().result()
    np.testing.assert_array_equal(found, np.asarray(made[3][1]["embed_tokens.weight"]).astype(jnp.bfloat16))


# A chunk is one run of the array's memory, a few long runs, or many short ones.
@pytest.mark.parametrize("chunk", [(1, 128, 512), (2, 128, 512), (2, 256, 64)])
def test_a_folder_gets_the_very_files_that_tensorstore_writes_and_gives_back_any_block(tmp_path, monkeypatch, chunk):
    called = set()

    def in_part(call, file, buffers):
        """A file system may move only a part of what it is asked to."""
        called.add(call.__name__)
        return call(file, [buffers[0][:9999]])

    for name in ("readv", "writev"):
        monkeypatch.setattr(os, name, partial(in_part, getattr(os, name)))
    values = np.random.default_rng(0).standard_normal((4, 256, 512)).astype(jnp.bfloat16)
    manifest = Manifest(new_version(0), None, {"w": Array(tuple("abcd"), (4,), (256, 512), "bfloat16", chunk)})
    halves = [((layers, slice(None), slice(None)), values[layers]) for layers in (slice(0, 2), slice(2, 4))]
    files = []
    for folder, scheme in ((tmp_path / "direct", ""), (tmp_path / "tensorstore", "file://")):
        store = Store(f"{scheme}{folder}")
        for write in store.write_blocks(manifest, "w", halves, create=True):
            write.result()
        store.commit(manifest)
        files.append({path.name: path.read_bytes() for path in (folder / manifest.version / "w").iterdir()})
    assert files[0] == files[1]
    boxes = {((0, 4), (0, 256), (0, 512)), ((1, 3), (100, 200), (30, 500)), ((2, 4), (128, 256), (0, 512))}
    reader = Reader(manifest.arrays, {"w": boxes})
    reader.read(Store(str(tmp_path / "tensorstore")), manifest.version)
    for box in boxes:
        assert reader.blocks["w", box].tobytes() == values[slices(box)].tobytes()
    assert called == {"readv", "writev"}, "the folder went through tensorstore"


@pytest.mark.parametrize("damage", ["manifest", "missing chunk", "flipped bit", "short", "newer format"])
@pytest.mark.parametrize("scheme", ["", "file://"], ids=["folder", "through tensorstore"])
def test_a_version_that_is_not_whole_cannot_be_read(history, copy, damage, scheme):
    store, name = Store(f"{scheme}{copy}"), history[2][3][0].version
    reader, manifest = whole_reader(store, name), copy / name / "manifest.json"
    chunk = next((copy / name / "lm_head.weight").glob("c.*"))
    if damage == "flipped bit":
        chunk.write_bytes(bytes([chunk.read_bytes()[0] ^ 1]) + chunk.read_bytes()[1:])
    elif damage == "short":
        chunk.write_bytes(chunk.read_bytes()[:-6])
    elif damage == "newer format":
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    else:
        (manifest if damage == "manifest" else chunk).unlink()
    with pytest.raises((StoreError, ValueError)):
        reader.read(store, name)
    assert reader.version == ""


def test_only_what_a_needed_version_is_built_from_is_kept(history, copy):
    manifests = [manifest for manifest, _ in history[2]]
    names, store_manager = [manifest.version for manifest in manifests], StoreManager(str(copy), "")
    (copy / "notes").mkdir()
    (copy / "notes" / "mine.txt").write_text("not jaxrl's")
    assert store_manager.unneeded([]) == set(names)
    for manifest in manifests:
        store_manager.add(manifest)
    store_manager.remove(store_manager.unneeded([names[4], names[1], None]))
    assert Store(str(copy)).versions() == [names[0], names[1], names[3], names[4]]
    store_manager.remove(store_manager.unneeded([names[4]]))
    assert {path.name for path in copy.iterdir()} == {names[3], names[4], "store.json", "notes"}


def test_two_runs_cannot_share_a_store(tmp_path):
    StoreManager(str(tmp_path), "/runs/a")
    StoreManager(str(tmp_path), "/runs/a")
    with pytest.raises(UserError, match=r"belongs to another run \(/runs/a\)"):
        StoreManager(str(tmp_path), "/runs/b")


def test_adapters_are_merged_and_the_copy_outlives_the_trainers_buffers(tmp_path):
    model = tiny.model(lora=4, data=2)
    params = tiny.params(model)
    values = jax.tree.map(np.array, params)
    writing = Publisher(model, str(tmp_path), 25, 10).publish(params, name := new_version(0))
    jax.tree.map(lambda x: x.delete(), params)
    writing.result()
    reader = whole_reader(Store(str(tmp_path)), name)
    reader.read(Store(str(tmp_path)), name)
    base, a, b = (values[f"layers.mlp.up_proj.{part}"][1] for part in ("weight", "lora_a", "lora_b"))
    np.testing.assert_allclose(tensors(reader)["model.layers.1.mlp.up_proj.weight"], base + 2 * b @ a, atol=1e-6)
    assert not any("lora" in stored for stored in tensors(reader))
