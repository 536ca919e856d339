"""`jaxrl export`: a checkpoint as a Hugging Face folder."""

import itertools
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore
from etils import epath
from safetensors.numpy import save_file

from jaxrl.config import MeshConfig
from jaxrl.errors import UserError
from jaxrl.hosts.process import configure_process
from jaxrl.models import weights
from jaxrl.models.checkpoints.files import INDEX_FILE
from jaxrl.models.checkpoints.names import stored_tensors
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.models.families import family_named, read_architecture
from jaxrl.models.parts.weight import Lora, Weight
from jaxrl.models.transformer import Transformer
from jaxrl.parallel.mesh import build_mesh
from jaxrl.parallel.sharding import Layout
from jaxrl.runs import checkpoints
from jaxrl.runs.checksums import MODULUS, part_checksum
from jaxrl.runs.damage import kvstore_spec
from jaxrl.runs.records import Record
from jaxrl.runs.run_folder import RunFolder

SHARD_BYTES = 4 * 2**30
LARGEST_IN_MEMORY = 8 * 2**30  # bytes of one stack of weights; DeepSeek-V4-Flash has three of 344 GiB


def export(run_dir: str, out: str, step: int | None = None, dtype: str = "float32") -> epath.Path:
    """Writes `out`, which appears only when whole. Returns the checkpoint that it read."""
    configure_process()
    checkpoint = checkpoints.find(run_dir, step)
    target = Path(out).expanduser().resolve()
    if "://" in out or (target.exists() and (target.is_file() or any(target.iterdir()))):
        raise UserError(f"Cannot export to {out!r}: give a new or empty local folder.")
    RunFolder(str(checkpoint.parent.parent))  # refuses a newer format, and an Atari run
    if cause := checkpoints.damage_in(checkpoint):
        raise UserError(f"{checkpoint} is damaged: {cause}. Export an earlier one with --step.")
    small_files = checkpoint.parent.parent / "model"
    hf_config = json.loads((small_files / "config.json").read_bytes())
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        folder = Path(scratch) / "model"
        folder.mkdir()
        _write_shards(_tensors(checkpoint, hf_config, jnp.dtype(dtype), Path(scratch)), folder)
        for file in small_files.iterdir():
            (folder / file.name).write_bytes(file.read_bytes())
        (folder / "config.json").write_text(json.dumps(_exported_config(hf_config, dtype), indent=2))
        for shard in folder.glob("*.safetensors"):
            shutil.copymode(folder / "config.json", shard)  # safetensors makes its files private
        folder.replace(target)
    return checkpoint


def _exported_config(hf_config: dict[str, object], dtype: str) -> dict[str, object]:
    """Adapts the base model's `config.json` to an export, which has no quantised weights."""
    config = {key: value for key, value in hf_config.items() if key not in ("quantization_config", "expert_dtype")}
    config |= family_named(config["model_type"]).export_config
    if not config.get("architectures"):  # SGLang picks its model by this
        config["architectures"] = [str(config["model_type"]).title().replace("_", "") + "ForCausalLM"]
    return config | {"dtype": dtype, "torch_dtype": dtype}


def _tensors(
    checkpoint: epath.Path, hf_config: dict[str, object], dtype: np.dtype, scratch: Path
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor under its Hugging Face name, with LoRA's adapters merged.

    Trained weights come from the checkpoint, and the rest from the base model.
    """
    record = checkpoints.read_record(checkpoint)
    arch = read_architecture(hf_config)
    settings = record["settings"]
    lora = Lora(settings["model.lora_rank"], settings["model.lora_alpha"])
    mesh = build_mesh(MeshConfig(), arch.dimensions(), jax.devices("cpu")[:1])
    model = Transformer(arch, Layout(mesh), lora)
    keeps_float32 = model.family.exports_precise_weights_in_float32
    base = None if all(map(model.is_trained, model.weights)) else _base_model(checkpoint, record)

    def trained(name: str) -> np.ndarray:
        if 4 * math.prod(model.weights[name].shape) > LARGEST_IN_MEMORY:
            return _spill(checkpoint, name, scratch / "stack.npy")
        return np.asarray(checkpoints.read_params(checkpoint, weights.describe(model, [name]))[name])

    def untrained(name: str, weight: Weight, index: tuple[int, ...]) -> np.ndarray:
        assert base
        part = (*(slice(i, i + 1) for i in index), *[slice(None)] * (len(weight.shape) - len(index)))
        return base.read(name, weight, part, np.int64 if weight.integer else np.float32)[(0,) * len(index)]

    for name, weight in model.weights.items():
        if weight.adapter:
            continue
        # Let go of the last weight first: a spilled file keeps its disk space for as long as it is mapped.
        stack = None
        value = None
        if model.is_trained(name):
            stack = trained(name)
        adapter = name.removesuffix("weight") + "lora_"
        factors = [trained(adapter + factor) for factor in "ba" if adapter + factor in model.weights]
        for index, stored in stored_tensors(name, weight):
            value = untrained(name, weight, index) if stack is None else stack[index]
            if factors:
                lora_b, lora_a = factors
                value += lora.scale * lora_b[index] @ lora_a[index]
            keeps_type = weight.integer or (weight.precise and keeps_float32)
            yield stored, np.array(value, value.dtype if keeps_type else dtype, order="C")


def _base_model(checkpoint: epath.Path, record: Record) -> HFCheckpoint:
    """Opens the model that the run started from: where the run last found it, or else where the checkpoint did."""
    path = record["settings"]["model.path"]
    latest = RunFolder(str(checkpoint.parent.parent)).description or record
    if (moved_to := latest["settings"]["model.path"]) != path:
        with suppress(UserError):
            return _same_model(moved_to, record)
    return _same_model(path, record)


def _same_model(path: str, record: Record) -> HFCheckpoint:
    base = HFCheckpoint(path)
    if base.fingerprint() != record["model_fingerprint"]:
        raise UserError(f"The run was trained on other weights than those now at {path}.")
    return base


def _spill(checkpoint: epath.Path, name: str, file: Path) -> np.ndarray:
    """Copies a stack to disk, a stored chunk at a time. Orbax reads only whole arrays, and a chunk spans the layers."""
    store = {"driver": "ocdbt", "base": kvstore_spec(checkpoint / "params"), "path": f"{name}/"}
    try:
        stored = tensorstore.open(
            {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}, read=True
        ).result()
        file.unlink(missing_ok=True)
        stack = np.lib.format.open_memmap(file, "w+", np.float32, stored.shape)
        sizes = zip(stack.shape, stored.spec().to_json()["metadata"]["chunks"], strict=True)
        slices_by_axis = [[slice(i, min(i + step, size)) for i in range(0, size, step)] for size, step in sizes]
        checksum = 0
        for chunk in itertools.product(*slices_by_axis):
            values = stored[chunk].read().result()
            stack[chunk] = values
            checksum += int(part_checksum(values, [side.start for side in chunk], stack.shape))
    except ValueError as error:
        raise UserError(f"Cannot read {name} in {checkpoint}: {str(error)[:200]}") from error
    checkpoints.check_checksums(checkpoint, "params", {name: checksum % MODULUS})
    return stack


def _write_shards(tensors: Iterator[tuple[str, np.ndarray]], folder: Path) -> None:
    """Writes safetensors files of about `SHARD_BYTES` each, and their index."""
    shard: dict[str, np.ndarray] = {}
    files: dict[str, str] = {}
    total = 0

    def flush() -> None:
        file = f"model-{len(set(files.values())) + 1:05d}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, value in tensors:
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            flush()
        shard[name] = value
        total += value.nbytes
    flush()
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
