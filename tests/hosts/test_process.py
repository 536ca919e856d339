import os
import subprocess
import sys

import pytest

OPTIONS = """
import sys, jax
from jax._src.compiler import get_compile_options
from jaxrl.hosts.process import configure_process
if sys.argv[2]:
    jax.config.update("jax_compilation_cache_dir", sys.argv[2])
configure_process(sys.argv[1])
options = get_compile_options(1, 1).SerializeAsString()
print(jax.config.values["jax_compilation_cache_dir"], b"/xla_gpu_per_fusion_autotune_cache_dir" in options)
"""


@pytest.mark.parametrize(
    ("shared", "own", "printed"),
    [("gs://bucket/run", "", "gs://bucket/run/xla False"), ("gs://bucket/run", "mine", "mine True")],
)
def test_xla_gets_no_bucket_path_and_a_scripts_own_cache_folder_stands(shared, own, printed):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    output = subprocess.check_output([sys.executable, "-c", OPTIONS, shared, own], env=environment, text=True)
    assert output.strip() == printed
