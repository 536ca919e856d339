"""Counts the bytes and requests that hosts need to load DeepSeek-V4-Flash from a bucket. Needs only its config.json.

python benchmarks/studies/bucket_reads.py [--config.model.path=FOLDER] [--config.KEY=VALUE ...]

The loader runs as it is on a made-up file of the model's shapes, less the decoding. Nothing is sent anywhere.
"""

import argparse
import json
import math
import re
from unittest import mock

import jax

from jaxrl.flags import load_config
from jaxrl.models import weights
from jaxrl.models.checkpoints import reader
from jaxrl.models.checkpoints.bucket import BucketFolder, MissingFile
from jaxrl.models.checkpoints.files import INDEX_FILE, locate
from jaxrl.models.checkpoints.names import stored_tensors
from jaxrl.models.transformer import Transformer
from jaxrl.planning import shapes
from jaxrl.telemetry.chips import GIB

FP8 = re.compile(r"\.(wq_a|wq_b|attn\.wkv|wo_a|wo_b|shared_experts\.w\d)\.weight")
BYTES = {"I64": 8, "F32": 4, "BF16": 2}


def header_of(model: Transformer) -> tuple[bytes, int]:
    """The start of a safetensors file with MXFP4 experts and FP8 projections, and the bytes of its tensors."""
    tensors = {}
    for name, weight in model.weights.items():
        for index, stored in stored_tensors(name, weight):
            shape = weight.shape[len(index) :]
            scale = stored.removesuffix("weight") + "scale"
            if ".experts." in stored:
                tensors[stored] = ("I8", (shape[0], shape[1] // 2))
                tensors[scale] = ("F8_E8M0", (shape[0], shape[1] // 32))
            elif FP8.search(stored):
                tensors[stored] = ("F8_E4M3", shape)
                tensors[scale] = ("F8_E8M0", [-(-size // 128) for size in shape])
            else:
                tensors[stored] = ("I64" if weight.integer else "F32" if "hc_" in stored else "BF16", shape)
    entries = {}
    end = 0
    for name, (kind, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * BYTES.get(kind, 1)
        entries[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text, end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=64)
    parser.add_argument("--devices", type=int, default=4, help="on each host")
    arguments, overrides = parser.parse_known_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", arguments.hosts * arguments.devices)
    config = load_config("dapo:deepseek-v4-flash", overrides)
    folder = locate(config.model.path, ("config.json",))
    model = shapes.build_model(config, reader.architecture_of(config.model.path))
    header, stored_bytes = header_of(model)
    sizes = []

    def read(_: BucketFolder, name: str, part: slice | None = None) -> tuple[bytes, bytes]:
        if name == INDEX_FILE or part is None:
            raise MissingFile(name)
        sizes.append(part.stop - part.start)
        return header[part] if part.stop <= len(header) else bytes(sizes[-1]), b""

    def fetch(band: reader._Band) -> None:
        """Asks for the same ranges, and decodes one column."""
        band.tensor.read((band.part[0], *(slice(0, 1) for _ in band.part[1:])))

    print(f"{stored_bytes / GIB:.1f} GiB stored, {stored_bytes / arguments.hosts / GIB:.2f} GiB for each host")
    with (
        mock.patch.object(BucketFolder, "__init__", lambda *_: None),
        mock.patch.object(BucketFolder, "read", read),
        mock.patch.object(reader, "locate", lambda *_: folder),
        mock.patch.object(reader._Band, "copy", fetch),
    ):
        checkpoint = reader.HFCheckpoint("gs://made-up/model")
        for host in (0, arguments.hosts // 2, arguments.hosts - 1):
            devices = jax.devices()[host * arguments.devices :][: arguments.devices]
            sizes.clear()
            for name, like in weights.describe(model, model.weights).items():
                for slab in weights.slabs(checkpoint, name, model.weights[name], like):
                    for part, _ in slab.source.shards(devices):
                        slab.source.read_shard(part)
            print(f"Host {host}: {sum(sizes) / GIB:.2f} GiB in {len(sizes)} requests")


if __name__ == "__main__":
    main()
