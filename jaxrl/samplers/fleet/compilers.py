"""The compilers that SGLang needs on a GPU, where it builds kernels as it runs. Its wheels bring neither."""

import os
import shutil

_DEFAULT_CUDA_HOME = "/usr/local/cuda"


def missing_compiler(path: str | None = None) -> str:
    """Says which compiler SGLang would not find with `path` as its PATH, and what to do. Empty if it finds both.

    It looks where `sglang.kernels.jit.utils.compile.toolchain` does.
    """
    variable = next((name for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)), None)
    if variable:
        nvcc = os.path.join(os.environ[variable], "bin", "nvcc")
        if not shutil.which(nvcc):
            return f"SGLang needs nvcc on a GPU, and there is no {nvcc}. Set {variable} to the CUDA 13 toolkit."
    elif not shutil.which("nvcc", path=path) and not shutil.which(f"{_DEFAULT_CUDA_HOME}/bin/nvcc"):
        return (
            f"SGLang needs nvcc on a GPU, and it is neither on PATH nor in {_DEFAULT_CUDA_HOME}. "
            "Install or load the CUDA 13 toolkit, or set CUDA_HOME to it."
        )
    host_compiler = os.environ.get("CXX") or "c++"
    if not shutil.which(host_compiler, path=path):
        return f"SGLang needs a C++ compiler on a GPU, and there is no {host_compiler}. Install g++, or set CXX."
    return ""
