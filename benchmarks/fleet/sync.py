"""A whole version of SmolLM2-135M in bfloat16, from the trainer into a real SGLang server.

It takes turns with a plain write of the same bytes to one file, and a read of that file. Both are in the folder for
temporary files, which `TMPDIR` moves to another disk.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import add
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import models
from benchmarks.harness import PLAIN_ALLOCATOR, Bench, Result
from benchmarks.table import Line, spread

TARGET = 2
REPEATS_PER_STEP = 5  # A sync is short, and so is noisy.


def row(bench: Bench) -> Iterator[Line]:
    model = models.random_model(bench, models.TINY)["model"] if bench.smoke else models.smollm(bench)
    arguments = {"model": model, "scratch": str(bench.folder()), "repeats": REPEATS_PER_STEP * bench.steps}
    found = bench.call("weight sync", __name__, arguments, variables=PLAIN_ALLOCATOR)
    line = Line("Full weight sync", "needs `jaxrl install-sglang --cpu`", target=f"at most {TARGET}x the time")
    if "times" not in found:
        yield line
        return
    times = found["times"]
    took = {name: f"{median(values):.3f}" for name, values in times.items()}
    sync = list(map(add, times["store write"], times["server load"]))
    plain = list(map(add, times["plain write"], times["plain read"]))
    share = median(sync) / median(plain)
    yield line._replace(
        work=f"{line.work}, {found['bytes'] / 2**20:.0f} MiB",
        ours=f"{median(sync):.3f} s: {took['store write']} to write and {took['server load']} to load, "
        f"of which {took['store read']} to read and check",
        against=f"a plain write and read: {median(plain):.3f} s, {took['plain write']} and {took['plain read']}",
        ratio=spread([ours / theirs for ours, theirs in zip(sync, plain, strict=True)], ".2f", "x", share),
        met=share <= TARGET,
    )
    yield Line(
        "Training is blocked for", f"{took['blocked']} s", f"a cast and a copy to the host: {took['plain copy']} s"
    )


def measure(model: str, scratch: str, repeats: int) -> Result:
    import jax
    import jax.numpy as jnp

    from benchmarks.fleet.common import load, server
    from jaxrl.config import Config, ModelConfig
    from jaxrl.hosts.allocator import keep_freed_memory
    from jaxrl.models import weights
    from jaxrl.models.checkpoints.reader import HFCheckpoint
    from jaxrl.planning.shapes import build_model
    from jaxrl.samplers.fleet.install import installed_kind
    from jaxrl.weights.publisher import Publisher
    from jaxrl_sglang.store import Store, as_bits, new_version

    if not installed_kind():
        return {}
    keep_freed_memory()
    folder = Path(scratch)
    pretrained = HFCheckpoint(model)
    built = build_model(Config(model=ModelConfig(dtype="bfloat16")), pretrained.arch)
    params = weights.load(built, pretrained, weights.describe(built, built.weights))
    publisher = Publisher(built, str(folder / "store"), 1, 60)
    cast = jax.jit(lambda x: x.astype(jnp.bfloat16))
    times: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, function: Callable[..., Any], *args: Any) -> Any:
        started = time.perf_counter()
        result = function(*args)
        times[name].append(time.perf_counter() - started)
        return result

    def plain_write(arrays: list[Any]) -> None:
        with (folder / "plain").open("wb") as file:
            file.writelines(as_bits(array).data for array in arrays)

    def store_write(blocks: Any, version: str) -> None:
        publisher.write(blocks, version).result()

    with server(model, folder / "server.log", "--config.model.dtype=bfloat16") as url:
        for step in range(repeats + 1):
            arrays = timed("plain copy", lambda: [jax.device_get(cast(x)) for x in params.values()])
            timed("plain write", plain_write, arrays)
            size = len(timed("plain read", (folder / "plain").read_bytes))
            (folder / "plain").unlink()
            del arrays
            version = new_version(step)
            timed("store write", store_write, timed("blocked", publisher.copy, params), version)
            timed("server load", load, url, folder / "store", version)
            Store(str(folder / "store")).remove(version)

    times["store read"] = list(map(float, re.findall(r"bytes in ([\d.]+) s", (folder / "server.log").read_text())))
    return {"bytes": size, "times": {name: values[1:] for name, values in times.items()}}
