import pytest

from tests.kernels import triton_interpreter


@pytest.fixture(autouse=True)
def interpreted_triton(request, monkeypatch):
    """For a test whose `platform` is `fused`."""
    if "platform" in request.fixturenames and request.getfixturevalue("platform") == "fused":
        triton_interpreter.use(monkeypatch)
