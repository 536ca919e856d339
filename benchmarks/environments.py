"""A virtual environment for each peer, made on first use in the user's cache folder."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


class Failed(Exception):
    """Ends one row. The others still run."""


class Environment(NamedTuple):
    python: str
    packages: tuple[str, ...]
    pip: bool = False  # only pip reads pip's settings, which is where a machine says which build of torch it wants


def _pins(text: str) -> tuple[str, ...]:
    return tuple(text.split())


ENVIRONMENTS = {
    "trl": Environment(
        "3.11", _pins("trl==1.20.0 torch==2.13.0 transformers==5.27.1 accelerate==1.16.0 datasets==5.2.0"), pip=True
    ),
    "tunix": Environment(
        "3.12", _pins("google-tunix==0.1.8 jax==0.11.0 jaxlib==0.11.0 flax==0.12.8 transformers==5.12.1")
    ),
    "maxtext": Environment("3.12", _pins("maxtext[tpu]==0.2.7 jax==0.12.1 flax==0.12.12 libtpu==0.0.53.3")),
    "sample-factory": Environment(
        "3.11",
        _pins(
            "sample-factory==2.1.1 torch==2.13.0 gymnasium==0.29.1 numpy==1.26.4 ale-py==0.12.1"
            " opencv-python-headless==4.11.0.86 jaxtyping==0.3.11"
        ),
        pip=True,
    ),
    # jaxrl itself, with the newest JAX of its lock file, which is MaxText's.
    "jaxrl-tpu": Environment("3.12", (f"--constraint={ROOT / 'requirements.lock'}", f"--editable={ROOT}[tpu]")),
}


def python_of(name: str, interpreters: Sequence[str]) -> str:
    """`interpreters` are tried before this one and those on PATH."""
    wanted, folder = ENVIRONMENTS[name], CACHE / "jaxrl" / "peers" / name
    python, record = folder / "bin" / "python", folder / "installed"
    if record.exists() and record.read_text() == repr(wanted):
        return str(python)
    print(f"Installing {name} into {folder}", file=sys.stderr)
    _run(_interpreter(name, interpreters), "-m", "venv", str(folder))
    if wanted.pip or not shutil.which("uv"):
        _run(str(python), "-m", "pip", "install", "--quiet", "--no-compile", *wanted.packages)
    else:
        _run("uv", "pip", "install", "--quiet", f"--python={python}", *wanted.packages)
    record.write_text(repr(wanted))
    return str(python)


def _interpreter(name: str, given: Sequence[str]) -> str:
    version = ENVIRONMENTS[name].python
    for python in filter(None, map(shutil.which, [*given, sys.executable, f"python{version}"])):
        if subprocess.run([python, "-V"], capture_output=True, text=True).stdout.startswith(f"Python {version}."):
            return python
    raise Failed(f"The environment {name} needs Python {version}. Put python{version} on PATH, or give --python.")


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"`{' '.join(command)}` failed:\n{done.stderr[-4000:]}")
