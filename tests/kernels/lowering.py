"""For lowering TPU and GPU kernels where there is neither."""

from importlib.util import find_spec
from types import SimpleNamespace


def pretend_to_have_chips(monkeypatch):
    """Mosaic asks which chip it is lowering for, and on JAX 0.12, so does Triton."""
    module = "jax._src.tpu_info" if find_spec("jax._src.tpu_info") else "jax._src.pallas.mosaic.tpu_info"
    monkeypatch.setattr(f"{module}.get_device_kind", lambda: "TPU v6 lite")
    monkeypatch.setattr(f"{module}.get_num_device_cores", lambda: 1)
    if find_spec("jax._src.gpu_info"):
        monkeypatch.setattr("jax._src.gpu_info.get_gpu_info", lambda: SimpleNamespace(compute_capability=90))
