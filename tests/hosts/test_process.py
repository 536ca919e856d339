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
print(jax.config.values["jax_persistent_cache_min_compile_time_secs"])
"""


@pytest.mark.parametrize(
    ("shared", "own", "printed"),
    [
        ("gs://bucket/run", "", "gs://bucket/run/xla False 1.0"),
        ("/run", "mine", "mine True 1.0"),
        ("", "mine", "mine True 0.0"),
    ],
)
def test_xla_gets_no_bucket_path_a_scripts_own_cache_stands_and_one_host_caches_all(shared, own, printed):
    environment = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    output = subprocess.check_output([sys.executable, "-c", OPTIONS, shared, own], env=environment, text=True)
    assert output.split() == printed.split()
