"""Tests run on 16 CPU devices. With JAX_PLATFORMS=cuda, the parity tests run on a GPU instead."""

import gc
import logging
import os
from importlib.metadata import version
from pathlib import Path

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
if os.environ["JAX_PLATFORMS"] == "cpu":
    # Tiny models spend their time compiling.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    if version("jaxlib").startswith("0.10."):
        # The older code generator takes half the time. JAX 0.12 has only the default one, and rejects this flag.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

import jax

from tests import typechecks

# Importing and tracing make millions of objects that live on, and the collector would keep looking through them.
gc.set_threshold(20_000)
typechecks.install()
jax.config.update("jax_num_cpu_devices", 16)
if os.environ["JAX_PLATFORMS"] != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_collection_modifyitems(items):
    """Files that start whole processes go first, so that the workers finish together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """One for all workers and the processes that they start, which keeps even the smallest programs."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared / "xla"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    """A fixture, because pytest's workers would inherit a path set on import, and lose torch."""
    folders = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


@pytest.fixture(autouse=True)
def fresh_logging():
    """A run in this process sets up logging, in a module's fixture too, and that would print to an old stream."""
    logger = logging.getLogger("jaxrl")
    logger.handlers.clear()
    logger.propagate = True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets in ../shared/data are absent")
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests import tiny

    return tiny.write_model(tmp_path_factory.mktemp("tiny"), "qwen3")


@pytest.fixture(scope="session")
def tiny_moe_folder(tmp_path_factory):
    from tests import tiny

    return tiny.write_model(tmp_path_factory.mktemp("tiny_moe"), "qwen3_moe")


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    from tests import tiny_runs

    return tiny_runs.write_task(tmp_path_factory.mktemp("task"))
