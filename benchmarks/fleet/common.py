"""A real server, and a random model, for the benchmarks in this folder."""

import json
import os
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from jaxrl.config import Config
from jaxrl.models.checkpoints.files import SMALL_FILES, small_files
from jaxrl.models.checkpoints.names import stored_tensors
from jaxrl.models.checkpoints.reader import architecture_of
from jaxrl.planning.shapes import build_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def server(model: str | Path, log: Path, *flags: str, cores: set[int] | None = None) -> Iterator[str]:
    """Yields the URL."""
    pin = ["taskset", "-c", ",".join(map(str, cores))] if cores else []
    command = [*pin, str(Path(sys.executable).with_name("jaxrl")), "fleet", "--config=dapo"]
    with log.open("w") as errors:
        process = subprocess.Popen(
            [*command, f"--config.model.path={model}", *flags], stdout=subprocess.PIPE, stderr=errors, text=True
        )
    try:
        url = process.stdout.readline().strip()
        while "fired up" not in log.read_text():
            if process.poll() is not None:
                sys.exit(log.read_text()[-2000:])
            time.sleep(0.2)
        yield url
    finally:
        process.terminate()
        process.wait()


def post(url: str, route: str, body: dict[str, Any]) -> bytes:
    headers = {"Content-Type": "application/json"}
    headers["Authorization"] = f"Bearer {os.environ.get('JAXRL_SGLANG_ADMIN_KEY', '')}"
    request = urllib.request.Request(f"{url}/{route}", json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as answer:
            return answer.read()
    except urllib.error.HTTPError as error:
        sys.exit(f"/{route}: {error.read().decode()}")


def load(url: str, store: Path, version: str) -> None:
    post(url, "flush_cache?timeout=10", {})  # waits until the server is idle, as the trainer does
    post(url, "update_weights_from_disk", {"model_path": f"jaxrl:{store}/{version}", "load_format": "auto"})


def random_model(folder: Path, **changes: Any) -> Path:
    """SmolLM2's config with `changes`, its tokenizer, and matrices of standard deviation 0.02."""
    folder.mkdir()
    for file in (found for pattern in SMALL_FILES for found in small_files(SMOLLM).glob(pattern)):
        shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    rng, tensors = np.random.default_rng(0), {}
    for name, weight in build_model(Config(), architecture_of(str(folder))).weights.items():
        values = (
            np.ones(weight.shape, np.float32)
            if weight.precise
            else 0.02 * rng.standard_normal(weight.shape, np.float32)
        )
        tensors |= {stored: values[index] for index, stored in stored_tensors(name, weight)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
