"""`jaxrl export`: a checkpoint as a Hugging Face folder."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import tensorstore
from etils import epath
from safetensors.numpy import save_file

from jaxrl.errors import UserError
from jaxrl.models.checkpoints.files import INDEX_FILE
from jaxrl.models.checkpoints.names import Index, adapter_names, publish
from jaxrl.runs import checkpoints
from jaxrl.runs.checksums import MODULUS, part_checksum
from jaxrl.runs.damage import kvstore_spec
from jaxrl.trainer.export_files import has_other_weights, write_small_files
from jaxrl.trainer.export_source import TrainedModel, exporting

SHARD_BYTES = 4 * 2**30
LARGEST_IN_MEMORY = 8 * 2**30  # bytes of one stack of weights; DeepSeek-V4-Flash has three of 344 GiB


def export(run_dir: str, out: str, step: int | None = None, dtype: str = "float32") -> epath.Path:
    """Writes `out`, which appears only when whole. Returns the checkpoint that it read."""
    with exporting(run_dir, out, step) as (trained, folder):
        _write_shards(_tensors(trained, jnp.dtype(dtype), folder.parent), folder)
        write_small_files(trained, folder, dtype)
    return trained.checkpoint


def _tensors(trained: TrainedModel, dtype: np.dtype, scratch: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each tensor under its Hugging Face name. Those that are not the text model's come last, unchanged."""
    model = trained.model
    own = publish(model.weights, partial(_open_weight, trained, dtype, scratch))
    if not has_other_weights(trained):
        yield from own
        return
    catalogue = trained.base.catalogue
    yield from ((catalogue.spell(name), value) for name, value in own)
    yield from catalogue.others({name: weight for name, weight in model.weights.items() if not weight.adapter})


def _open_weight(trained: TrainedModel, dtype: np.dtype, scratch: Path, name: str) -> Callable[[Index], np.ndarray]:
    """Gives a weight's tensors, with its adapter merged. The base model has those that were not trained."""
    model = trained.model
    weight = model.weights[name]
    stack = None
    if model.is_trained(name):
        is_large = 4 * math.prod(weight.shape) > LARGEST_IN_MEMORY
        stack = _spill(trained.checkpoint, name, scratch / "stack.npy") if is_large else trained.read(name)
    factors = [trained.read(factor) for factor in adapter_names(name) if factor in model.weights]
    # Rounding an untrained weight such as a router's bias would change which experts are chosen.
    keeps_float32 = weight.precise and (not weight.trained or model.family.exports_precise_weights_in_float32)
    keeps_type = weight.integer or keeps_float32

    def untrained(index: Index) -> np.ndarray:
        part = (*(slice(i, i + 1) for i in index), *[slice(None)] * (len(weight.shape) - len(index)))
        return trained.base.read(name, weight, part, np.int64 if weight.integer else np.float32)[(0,) * len(index)]

    def tensor(index: Index) -> np.ndarray:
        value = untrained(index) if stack is None else stack[index]
        if factors:
            lora_a, lora_b = factors
            value += model.lora.scale * lora_b[index] @ lora_a[index]
        # A copy, since a spilled file keeps its disk space for as long as any of it is mapped.
        return np.array(value, value.dtype if keeps_type else dtype)

    return tensor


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
        shard[name] = np.asarray(value, order="C")  # safetensors writes memory as it lies
        total += value.nbytes
    flush()
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
