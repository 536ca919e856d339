#!/usr/bin/env bash
# Installs the wheels of gpu/offline.txt into a folder, with no network, and fits them to the image that it describes.
# usage: [PYTHON=python] gpu/unpack.sh WHEELS FOLDER
set -euo pipefail
"${PYTHON:-python3}" -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target "$2" "$1"/*.whl
# tokamax imports this for its own benchmarks. The real one needs some 50 MiB of wheels.
mkdir -p "$2/xprof/cli/tools"
touch "$2/xprof/cli/tools/get_kernel_stats_tool.py"
# jax-triton wants Triton 3.7 for this constant. It is for tensor descriptors, which none of these kernels uses.
sed -i 's/from triton.backends.nvidia.driver import TMA_TF32 .*/_TMA_TF32 = None/' "$2/jax_triton/triton_lib.py"
