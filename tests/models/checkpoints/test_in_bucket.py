"""Models at gs:// URLs, against a server on loopback. The oracle is the same model in a local folder."""

import contextlib
import io
import json
import multiprocessing
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
import tensorstore
from safetensors.numpy import load_file, save_file

import jaxrl
from jaxrl import cli
from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.flags import load_config
from jaxrl.models import weights
from jaxrl.models.checkpoints import files, reader
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.read_layout import ReadLayout
from jaxrl.runs import checkpoints
from jaxrl.runs.run import Run
from jaxrl.trainer.base_model import BaseModel
from tests import tiny, tiny_deepseek, tiny_families, tiny_runs
from tests.launch.bucket import serving
from tests.models.checkpoints import test_quantisation as quantised
from tests.tiny_adapters import train_adapter

pytestmark = pytest.mark.slow

HOSTS = 64
DEVICES_ON_A_HOST = 4
INDEX = "model.safetensors.index.json"
SECOND = "model-2.safetensors"


@pytest.fixture(scope="module")
def bucket():
    with serving() as server:
        yield server


@pytest.fixture(scope="module")
def call(bucket, tmp_path_factory):
    """Calls a function in a process of its own, since tensorstore reads its endpoint once."""
    home = tmp_path_factory.mktemp("home")
    own = {"JAX_NUM_CPU_DEVICES": str(HOSTS * DEVICES_ON_A_HOST), "XDG_CACHE_HOME": str(home)}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (bucket.environment(home) | own).items():
            patch.setenv(name, value)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield lambda function, *arguments: process.submit(function, *arguments).result(300)


@pytest.fixture(scope="module")
def split_folder(tiny_moe_folder, tmp_path_factory):
    """A model in two files, with an index."""
    folder = shutil.copytree(tiny_moe_folder, tmp_path_factory.mktemp("split") / "model")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-{1 + i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def upload(bucket, folder, name):
    for file in folder.iterdir():
        bucket.put(f"{name}/{file.name}", file.read_bytes())
    return f"gs://bucket/{name}"


def assert_loads_the_same(url, folder, model, described):
    local, remote = HFCheckpoint(str(folder)), HFCheckpoint(url)
    assert remote.fingerprint() == local.fingerprint()
    wanted = weights.load(model, local, described)
    for name, got in weights.load(model, remote, described).items():
        assert (got.sharding, got.dtype) == (described[name].sharding, described[name].dtype), name
        assert np.asarray(got).tobytes() == np.asarray(wanted[name]).tobytes(), name


def load_on_meshes(url, folder):
    model = tiny.model("qwen3_moe", replica=2, data=2, expert=2, tensor=2)
    with mock.patch.object(reader, "_VALUES_IN_A_REQUEST", 700):  # so that a matrix takes several
        assert_loads_the_same(url, folder, model, weights.describe(model, model.weights))
    model = tiny.model("qwen3_moe", data=4, context=2)
    names = ["layers.mlp.experts.up_proj.weight", "layers.self_attn.q_proj.weight"]
    assert_loads_the_same(url, folder, model, weights.describe(model, names, "bfloat16", host=True))


def test_weights_are_those_of_a_local_copy(bucket, call, split_folder):
    call(load_on_meshes, upload(bucket, split_folder, "models/split 100%#1") + "/", split_folder)


def load_uneven_stacks(url, folder):
    model = tiny.model("qwen3_moe", changes=UNEVEN, data=4)
    names = ["layers.mlp.experts.up_proj.weight", "layers.mlp.gate.weight"]
    assert_loads_the_same(url, folder, model, weights.describe(model, names))

    exchange, exchanged = ReadLayout.exchange, []
    layer_bytes = 5 * 32 * 8 * 4  # of a device's shard of those experts
    with (
        mock.patch.object(weights, "_SLAB_BYTES", 2 * layer_bytes),
        mock.patch.object(ReadLayout, "exchange", lambda self, x: exchanged.append(self.shape) or exchange(self, x)),
    ):
        assert_loads_the_same(url, folder, model, weights.describe(model, names[:1]))
    assert exchanged == [(2, 5, 32, 32), (1, 5, 32, 32)]


# On 4 devices, neither the 15 experts' matrices nor the routers' 15 rows divide, and a run of rows spans two layers.
UNEVEN = {"num_hidden_layers": 3, "num_experts": 5}


def test_stacks_that_the_devices_do_not_divide(bucket, call, tmp_path):
    folder = tiny.write_model(tmp_path, "qwen3_moe", **UNEVEN)
    call(load_uneven_stacks, upload(bucket, folder, "uneven"), folder)


def load_quantised(url, bits):
    model = tiny_deepseek.model(quantised.QUANTISED, data=2, expert=2, tensor=2)
    pretrained = HFCheckpoint(url)
    pretrained.check(model.weights)
    for name, loaded in weights.load(model, pretrained, weights.describe(model, bits)).items():
        np.testing.assert_array_equal(np.asarray(loaded).view(np.uint32), bits[name])
    part = np.s_[1:4, 2:5, 11:26, 19:67]
    odd = pretrained.read(quantised.EXPERTS, model.weights[quantised.EXPERTS], part, np.float32)
    np.testing.assert_array_equal(odd.view(np.uint32), bits[quantised.EXPERTS][part])
    return pretrained.fingerprint()


def test_quantised_values_match_bit_for_bit(bucket, call, tmp_path):
    tensors, bits = quantised.tensors_and_bits()
    local = quantised.write(tmp_path, tensors)
    assert call(load_quantised, upload(bucket, tmp_path, "quantised"), bits) == local.fingerprint()


def load_fused(url, folder):
    model = tiny_families.model("gpt_oss", data=2, expert=2)
    names = [name for name in model.weights if ".from0.mlp.experts." in name]
    assert len(names) == 6
    assert_loads_the_same(url, folder, model, weights.describe(model, names))


@pytest.mark.parametrize("is_quantised", [False, True])
def test_fused_experts_are_read_by_their_own_devices(bucket, call, tmp_path, is_quantised):
    pytest.importorskip("torch", reason="transformers makes the model, and needs torch")
    from tests.models.checkpoints.test_as_published import read, to_mxfp4

    tiny_families.write(tmp_path, "gpt_oss")
    if is_quantised:
        to_mxfp4(tmp_path)
    url = upload(bucket, tmp_path, f"fused-{is_quantised}")
    call(load_fused, url, tmp_path)
    call(open_fused, url)
    bucket.sent.clear()
    call(read_as_device, 3, "layers.from0.mlp.experts.down_proj.weight")
    held = [x for name, x in read(tmp_path).items() if re.search(r"layers\.[02]\..*down_proj(_blocks|_scales)?$", name)]
    assert sum(bucket.sent) == sum(x.nbytes for x in held) / 4


def open_fused(url):
    _opened.update(checkpoint=HFCheckpoint(url), model=tiny_families.model("gpt_oss", data=2, expert=2))


def read_as_device(device, name):
    read_as(jax.devices()[device : device + 1], name)


def load_adapter(url, folder):
    for rank in (0, 4):
        model = tiny.model("qwen3_moe", lora=rank, data=4)
        names = [name for name in model.weights if "q_proj" in name]
        assert_loads_the_same(url, folder, model, weights.describe(model, names))


def test_an_adapter_and_its_base_may_both_be_in_a_bucket(bucket, call, tiny_moe_folder, tmp_path):
    pytest.importorskip("peft", reason="PEFT makes the adapter, and needs torch")
    train_adapter(tiny_moe_folder, tmp_path)
    url = upload(bucket, tmp_path, "adapter")
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = upload(bucket, tiny_moe_folder, "adapted")
    bucket.put("adapter/adapter_config.json", json.dumps(config).encode())
    call(load_adapter, url, tmp_path)


# The mesh of DeepSeek-V4-Flash's preset on 256 devices, and a model just wide enough for it.
POD = {"data": 4, "expert": 8, "context": 8}
WIDE = {"hidden_size": 256, "q_lora_rank": 256, "n_routed_experts": 64, "num_attention_heads": 32}
_opened = {}


def open_on_pod(url):
    _opened.update(checkpoint=HFCheckpoint(url), model=tiny_deepseek.model(WIDE, **POD))


def read_as_host(host, name):
    read_as(jax.devices()[DEVICES_ON_A_HOST * host :][:DEVICES_ON_A_HOST], name)


def read_as(devices, name):
    model = _opened["model"]
    for slab in weights.slabs(_opened["checkpoint"], name, model.weights[name], weights.describe(model, [name])[name]):
        for part, _ in slab.source.shards(devices):
            slab.source.read_shard(part)


@pytest.fixture(scope="module")
def opening_cost(bucket, call, tmp_path_factory):
    """Opens the wide model, whose experts are MXFP4. Returns the requests that it took."""
    folder = tmp_path_factory.mktemp("wide")
    tensors = {f"layers.{layer}.attn.wq_a.weight": ("F32", np.ones((256, 256), np.float32)) for layer in range(4)}
    tensors |= {f"layers.{layer}.attn.wo_b.weight": ("F32", np.ones((256, 16), np.float32)) for layer in range(4)}
    for layer, expert in np.ndindex(4, 64):
        for matrix, (rows, columns) in (("w1", (32, 256)), ("w2", (256, 32))):
            name = f"layers.{layer}.ffn.experts.{expert}.{matrix}"
            tensors[f"{name}.weight"] = ("I8", np.ones((rows, columns // 2), np.uint8))
            tensors[f"{name}.scale"] = ("F8_E8M0", np.ones((rows, columns // 32), np.uint8))
    quantised.write(folder, tensors, WIDE)
    url = upload(bucket, folder, "wide")
    bucket.sent.clear()
    call(open_on_pod, url)
    return len(bucket.sent)


@pytest.mark.parametrize(
    ("name", "split_axis", "stored_bytes", "requests"),
    [
        # Each of the 256 matrices and each of their scales is one request, whichever way the devices cut it.
        ("layers.mlp.experts.gate_proj.weight", "columns", 256 * 32 * (128 + 8), 2 * 256),
        ("layers.mlp.experts.down_proj.weight", "rows", 256 * 256 * (16 + 1), 2 * 256),
        # With fewer matrices than devices, a device asks for one run of rows, or for its own rows of each layer.
        ("layers.self_attn.wq_a.weight", "columns", 4 * 256 * 256 * 4, 256),
        ("layers.self_attn.wo_b.weight", "rows", 4 * 256 * 16 * 4, 4 * 256),
    ],
)
def test_each_of_64_hosts_reads_only_its_share(bucket, call, opening_cost, name, split_axis, stored_bytes, requests):
    axes = tiny_deepseek.model(WIDE).weights[name].axes
    assert axes[-1 if split_axis == "columns" else -2] in ("embed", "expert_embed")
    assert opening_cost == 6  # config.json, a listing, the index, and three for the one file's header
    for host in range(HOSTS):
        bucket.sent.clear()
        call(read_as_host, host, name)
        assert (sum(bucket.sent), len(bucket.sent)) == (stored_bytes / HOSTS, requests / HOSTS), host


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        code = cli.main([*map(str, arguments)])
    return code, out.getvalue(), errors.getvalue()


def open_anew(url):
    files._copy_small_files.cache_clear()
    HFCheckpoint(url)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", None, "There is no gs://bucket/damaged/config.json"),
        (SECOND, None, f"There is no gs://bucket/damaged/{SECOND}"),
        (INDEX, None, f"gs://bucket/damaged has model-1.safetensors, but no {INDEX}"),
        (INDEX, lambda _: b"{}", f"the weight_map of gs://bucket/damaged/{INDEX}"),
        (SECOND, lambda content: content[:-1], f"{SECOND}: the file is cut short"),
        (SECOND, lambda content: content[:100], f"{SECOND}: the file is cut short"),
        (SECOND, lambda _: b"", f"{SECOND}: the file is cut short"),
        (SECOND, lambda _: b"version https://git-lfs", f"{SECOND}: it is not a safetensors file"),
        (SECOND, lambda content: content.replace(b'"F32"', b'"F64"', 1), "too few bytes"),
    ],
)
def test_a_missing_or_damaged_file_is_named(bucket, call, split_folder, file, damage, message):
    url = upload(bucket, split_folder, "damaged")
    _, content = bucket.objects.pop(f"damaged/{file}")
    if damage:
        bucket.put(f"damaged/{file}", damage(content))
    with pytest.raises(UserError, match=message):
        call(open_anew, url)


@pytest.mark.parametrize(
    ("url", "status", "message"),
    [
        ("gs://absent/model", None, "There is no gs://absent/model/config.json. Check that the bucket exists"),
        ("gs://bucket/private", 401, "access was refused"),
        ("gs://bucket/private", 403, "access was refused"),
        ("s3://bucket/model", None, "gs://BUCKET/FOLDER"),
        ("gs://", None, "gs://BUCKET/FOLDER"),
    ],
)
def test_a_bucket_that_cannot_be_read_gets_one_line(bucket, call, monkeypatch, url, status, message):
    if status:
        monkeypatch.setattr(bucket, "answer", lambda *_: (status, {"error": {"code": status, "message": "No."}}))
    code, _, errors = call(command, "plan", "--config=dapo", f"--config.model.path={url}", "--hardware=v6e-8")
    assert code == 1 and message in errors and errors.count("\n") == 1, errors


def test_a_refused_listing_is_not_taken_for_a_model_without_a_tokenizer(bucket, call, tiny_folder, monkeypatch):
    def only_reads(method, url, *rest):
        return answer(method, url, *rest) if "alt=media" in url else (403, {"error": {"code": 403}})

    answer = bucket.answer
    monkeypatch.setattr(bucket, "answer", only_reads)
    with pytest.raises(UserError, match="Cannot list gs://bucket/unlisted: access was refused"):
        call(open_anew, upload(bucket, tiny_folder, "unlisted"))


def read_while_replaced(url):
    checkpoint = HFCheckpoint(url)
    store = tensorstore.KvStore.open(f"{url}/").result()
    store["model.safetensors"] = store["model.safetensors"]
    checkpoint.fingerprint()


def test_a_file_that_is_replaced_during_a_load_is_refused(bucket, call, tiny_folder):
    with pytest.raises(UserError, match="was replaced while it was being read"):
        call(read_while_replaced, upload(bucket, tiny_folder, "replaced"))


def folder_for_servers(url, dummy_load, free_bytes):
    files._copy_small_files.cache_clear()
    config = Config()
    config.model.path = url
    config.sglang.dummy_load = dummy_load
    with mock.patch.object(shutil, "disk_usage", lambda _: mock.Mock(free=free_bytes)):
        return BaseModel(config).folder_for_servers()


def test_servers_get_a_local_folder_with_weights_only_if_they_load_them(bucket, call, split_folder):
    def contents(folder):
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    url, model = upload(bucket, split_folder, "served"), contents(split_folder)
    small = {name: content for name, content in model.items() if "safetensors" not in name}
    assert contents(call(folder_for_servers, url, True, 0)) == small
    with pytest.raises(UserError, match=r"needs .* GiB more in .*sglang\.dummy_load.*XDG_CACHE_HOME"):
        call(folder_for_servers, url, False, 2**30)
    whole = call(folder_for_servers, url, False, 2**31)
    assert contents(whole) == model

    (whole / SECOND).unlink()
    (whole / f".{SECOND}.of_a_killed_job").mkdir()
    assert contents(call(folder_for_servers, url, False, 2**30 + len(model[SECOND]))) == model
    assert call(folder_for_servers, url, False, 0) == whole

    model[SECOND] = model[SECOND][:-4] + bytes(4)
    bucket.put(f"served/{SECOND}", model[SECOND])
    assert contents(call(folder_for_servers, url, False, 2**31)) == model
    del bucket.objects["served/chat_template.jinja"], small["chat_template.jinja"]
    assert contents(call(folder_for_servers, url, True, 0)) == small


def start_run(flags):
    """Opens a run, saves it, and returns every array that it read from a model's files."""
    loaded, load = [], weights.load
    config = load_config("dapo", flags[1:])
    saved = checkpoints.saved_steps(checkpoints.absolute(config.run_dir))
    with (
        tiny_runs.on_devices(2),
        mock.patch.object(weights, "load", lambda *given: loaded.append(load(*given)) or loaded[-1]),
        jaxrl.open_run(config) as run,
    ):
        with mock.patch.object(Run, "unsaved", not saved):  # a step would only add a compile
            run.save()
        return jax.device_get(loaded)


def test_every_model_of_a_run_may_be_in_a_bucket_and_may_move(bucket, call, tiny_folder, task, tmp_path):
    def flags(run_dir, model, other):
        roles = {"critic__enabled": True, "critic__path": other, "distill__teacher": other, "kl__coef": 0.1}
        settings = {"data__eval": "", "model__lora_rank": 2, "algorithm__advantage": "gae"}
        return tiny_runs.flags(model, task, tmp_path / run_dir, **roles, **settings)

    local, other = shutil.copytree(tiny_folder, tmp_path / "model"), tiny.write_model(tmp_path / "other", "qwen3", 1)
    url, other_url = upload(bucket, local, "policy"), upload(bucket, other, "other")
    wanted = call(start_run, flags("moved", local, other))
    np.testing.assert_equal(call(start_run, flags("born there", url, other_url)), wanted)
    assert call(command, "export", tmp_path / "moved", tmp_path / "before")[0] == 0

    shutil.rmtree(local)
    call(start_run, flags("moved", url, other_url))
    call(start_run, flags("born there", tiny_folder, other))
    with pytest.raises(UserError, match="belongs to another model"):
        call(start_run, flags("moved", other_url, other_url))
    assert call(command, "export", tmp_path / "moved", tmp_path / "after")[0] == 0
    before, after = (tiny_runs.contents(tmp_path / name) for name in ("before", "after"))
    assert sorted(after.values()) == sorted(before.values())

    code, out, errors = call(
        command, "plan", *flags("planned", url, other_url), "--hardware=v6e-4", "--quick", "--json"
    )
    assert code == 0 and json.loads(out), errors
