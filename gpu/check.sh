#!/usr/bin/env bash
# On one GPU, in four parts of under 10 minutes each: the parity tests; training and decoding at full-size shapes,
# against transformers and the card's limits; the grouped matmul; and whether fine-tuning and then RL learn. It uses
# random weights and no network.
# It needs JAX with CUDA, flax, optax, chex, jaxtyping, beartype, psutil, transformers and pytest; the comparisons with
# transformers also need torch, which for the speed may be in another Python. Learning needs all that jaxrl depends on.
# usage: [PYTHON=python] [TORCH_PYTHON=python] gpu/check.sh [tests|speed [BENCHMARK_FLAG...]|experts|learning]
set -uo pipefail
case ${1:-tests} in
tests | speed | experts | learning) ;;
*) echo "There is no part '$1'. The parts are: tests speed experts learning" >&2 && exit 2 ;;
esac
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
export JAX_PLATFORMS=cuda,cpu PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
"$python" -c 'import jax; print("JAX", jax.__version__, "on", jax.devices("gpu")[0].device_kind)' || exit
status=0

if [ "${1:-tests}" = tests ]; then
  parallel=()
  "$python" -c 'import xdist' 2>/dev/null && parallel=(-n 6)
  XLA_PYTHON_CLIENT_PREALLOCATE=false timeout 270 "$python" -m pytest -q "${parallel[@]}" -m "not hub and not slow" \
    -k "not test_a_run_exports and not test_a_run_with_adapters" \
    tests/kernels tests/models/families/test_transformers.py tests/learner/test_step.py \
    tests/samplers/embedded tests/rollout/test_waiting.py || status=1
fi
if [ "${1:-speed}" = speed ]; then
  timeout 560 "$python" -m benchmarks h100 --verbose --environment="trl=${TORCH_PYTHON:-$python}" "${@:2}" || status=1
fi
if [ "${1:-experts}" = experts ]; then
  XLA_PYTHON_CLIENT_MEM_FRACTION=0.92 timeout 200 "$python" gpu/speed.py --experts || status=1
fi
if [ "${1:-learning}" = learning ]; then
  timeout 560 "$python" -m gpu.learning || status=1
fi
exit $status
