"""For lowering TPU kernels where there is no TPU."""

from importlib.util import find_spec


def pretend_to_have_chips(monkeypatch):
    """Mosaic asks which chip it is lowering for."""
    module = "jax._src.tpu_info" if find_spec("jax._src.tpu_info") else "jax._src.pallas.mosaic.tpu_info"
    monkeypatch.setattr(f"{module}.get_device_kind", lambda: "TPU v6 lite")
    monkeypatch.setattr(f"{module}.get_num_device_cores", lambda: 1)
