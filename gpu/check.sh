#!/usr/bin/env bash
# On one GPU, with random weights and no network. Each part is meant to take under 10 minutes; with no part, all run.
#   tests     the parity tests
#   speed     training and decoding at Qwen2.5-1.5B's shape, against transformers and the card's limits
#   grpo      a whole GRPO step at that shape, against TRL's
#   kernels   attention and the grouped matmul, each beside its limit
#   learning  whether fine-tuning and then RL learn
# It needs jaxrl's `cuda` and `dev` extras, or else WHEELS: a folder with the wheels of gpu/offline.txt. The peers need
# torch, and `grpo` TRL; for `speed` and `grpo` they may be in another Python.
# usage: [PYTHON=python] [TORCH_PYTHON=python] [WHEELS=FOLDER] gpu/check.sh [PART [BENCHMARK_FLAG...]]
set -uo pipefail
part=${1:-}
case $part in
"" | tests | speed | grpo | kernels | learning) ;;
experts) part=kernels ;; # its earlier name
*) echo "There is no part '$part'. The parts are: tests speed grpo kernels learning" >&2 && exit 2 ;;
esac
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
export JAX_PLATFORMS=cuda,cpu PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
if [ -n "${WHEELS:-}" ]; then
  unpacked=$(mktemp -d) || exit
  trap 'rm -r "$unpacked"' EXIT
  "$root/gpu/unpack.sh" "$WHEELS" "$unpacked" || exit
  PYTHONPATH+=":$unpacked"
fi
cd "$root" || exit
"$python" -c 'import jax; print("JAX", jax.__version__, "on", jax.devices("gpu")[0].device_kind)' ||
  { echo "JAX finds no GPU, so every figure is unmeasured." >&2 && exit 1; }
# Without these, jaxrl would take its plain kernels, and the tests of the fused ones would skip.
"$python" -c 'import jax_triton, tokamax.ops.gpu; print("tokamax", tokamax.__version__)' || exit
status=0

if [ "${part:-tests}" = tests ]; then
  parallel=()
  "$python" -c 'import xdist' 2>/dev/null && parallel=(-n 6)
  XLA_PYTHON_CLIENT_PREALLOCATE=false timeout 560 "$python" -m pytest -q "${parallel[@]}" -m "not hub and not slow" \
    -k "not test_a_run_exports and not test_a_run_with_adapters" \
    tests/kernels tests/models/families/test_transformers.py tests/learner/test_step.py \
    tests/samplers/embedded tests/rollout/test_waiting.py || status=1
fi
peers=(--verbose --environment="trl=${TORCH_PYTHON:-$python}")
if [ "${part:-speed}" = speed ]; then
  timeout 560 "$python" -m benchmarks h100 "${peers[@]}" "${@:2}" || status=1
fi
if [ "${part:-grpo}" = grpo ]; then
  timeout 560 "$python" -m benchmarks h100-grpo "${peers[@]}" "${@:2}" || status=1
fi
if [ "${part:-kernels}" = kernels ]; then
  XLA_PYTHON_CLIENT_MEM_FRACTION=0.92 timeout 560 "$python" gpu/speed.py --kernels || status=1
fi
if [ "${part:-learning}" = learning ]; then
  timeout 560 "$python" -m gpu.learning || status=1
fi
exit $status
