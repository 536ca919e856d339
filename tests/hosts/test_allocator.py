"""Each case has a process of its own, since the allocator's settings cannot be undone."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

JOINED = """
import ctypes, resource, time, jax, psutil
from jaxrl.config import HostsConfig
from jaxrl.hosts.commands import join
with join(HostsConfig(), object):
"""
FAULTS_OF_A_LATER_STEP = """
    step = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda i, y: y.at[i].add(y[i + 1]), x[:, None] * x)[0, 0])
    x, faults = jax.numpy.ones(6000), []
    for _ in range(30):  # the block can move in each of the first few
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step(x).block_until_ready()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    print(min(faults) / faults[0])
"""
BLOCKS_HELD_AFTER_A_SPLIT = """
    libc, size = ctypes.CDLL(None), 600 * 2**20
    libc.malloc.restype, before = ctypes.c_void_p, psutil.Process().memory_info().rss
    old = ctypes.memset(libc.malloc(size), 1, size)
    libc.malloc(size // 8)  # above it, so that its place cannot grow
    time.sleep(0.5)
    libc.free(ctypes.c_void_p(old))
    ctypes.memset(libc.malloc(size + 2**20), 1, size)
    time.sleep(1)
    print((psutil.Process().memory_info().rss - before) / size)
"""


def measured(body, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    env |= {"JAX_PLATFORMS": "cpu", **variables}
    return float(subprocess.check_output([sys.executable, "-c", JOINED + body], env=env))


def test_a_step_reuses_the_pages_of_the_one_before():
    assert measured(FAULTS_OF_A_LATER_STEP) < 0.1


def test_a_large_block_that_moves_gives_its_old_place_back():
    assert measured(BLOCKS_HELD_AFTER_A_SPLIT) < 1.2


def test_a_users_own_settings_stand():
    assert measured(BLOCKS_HELD_AFTER_A_SPLIT, MALLOC_MMAP_MAX_="0") > 1.8
