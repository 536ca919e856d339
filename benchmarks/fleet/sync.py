"""A whole version of SmolLM2-135M in bfloat16, from the trainer into a real server, beside a plain write and read.

python benchmarks/fleet/sync.py [--folder WHERE_TO_WRITE]
"""

import argparse
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
from common import SMOLLM, load, server

from jaxrl.config import Config, ModelConfig
from jaxrl.hosts.allocator import keep_freed_memory
from jaxrl.models import weights
from jaxrl.models.checkpoints.reader import HFCheckpoint
from jaxrl.planning.shapes import build_model
from jaxrl.weights.publisher import Publisher
from jaxrl_sglang.store import Store, as_bits, new_version


def main(folder: Path, repeats: int) -> None:
    keep_freed_memory()
    pretrained, times = HFCheckpoint(SMOLLM), defaultdict(list)
    model = build_model(Config(model=ModelConfig(dtype="bfloat16")), pretrained.arch)
    params = weights.load(model, pretrained, weights.describe(model, model.weights))
    publisher, cast = Publisher(model, str(folder / "store"), 1, 60), jax.jit(lambda x: x.astype(jnp.bfloat16))

    def timed(name: str, function: Callable[..., Any], *args: Any) -> Any:
        started, result = time.perf_counter(), function(*args)
        times[name].append(time.perf_counter() - started)
        return result

    def plain_write(arrays: list[Any]) -> None:
        with (folder / "plain").open("wb") as file:
            file.writelines(as_bits(array).data for array in arrays)

    with server(SMOLLM, folder / "server.log", "--config.model.dtype=bfloat16") as url:
        for step in range(repeats + 1):
            arrays = timed("plain copy to host", lambda: [jax.device_get(cast(x)) for x in params.values()])
            timed("plain write", plain_write, arrays)
            size = len(timed("plain read", (folder / "plain").read_bytes))
            (folder / "plain").unlink()
            del arrays
            writing = timed("training blocked", publisher.publish, params, version := new_version(step))
            timed("store write", writing.result)
            timed("server load", load, url, folder / "store", version)
            Store(str(folder / "store")).remove(version)

    times["of which store read"] = [
        float(x) for x in re.findall(r"bytes in ([\d.]+) s", (folder / "server.log").read_text())
    ]
    print(f"{size / 2**20:.0f} MiB; median and range of {repeats}, after one warm-up")
    took = {name: median(values[1:]) for name, values in times.items()}
    for name, values in times.items():
        print(f"{name:20} {took[name]:.3f} s  ({min(values[1:]):.3f} to {max(values[1:]):.3f})")
    sync, plain = took["store write"] + took["server load"], took["plain write"] + took["plain read"]
    print(f"sync / plain write and read: {sync / plain:.2f}")
    print(f"the store alone / plain: {(took['store write'] + took['of which store read']) / plain:.2f}")
    print(f"training blocked / plain copy to host: {took['training blocked'] / took['plain copy to host']:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        main(Path(scratch).resolve(), arguments.repeats)
