# jaxrl and SGLang for NVIDIA GPUs. From the repository's root: docker build --file gpu/Dockerfile --tag jaxrl .
# SGLang compiles kernels as it runs, so the image needs nvcc.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

RUN apt-get update \
  && apt-get install --yes --no-install-recommends libnuma1 python3-dev python3-venv tini \
  && rm -rf /var/lib/apt/lists/*

# The image's own CUDA libraries would hide the newer ones that JAX and torch bring.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 PATH=/opt/jaxrl/.venv/bin:$PATH PYTHONUNBUFFERED=1

COPY . /opt/jaxrl
RUN UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 /opt/jaxrl/scripts/install /opt/jaxrl/.venv cuda \
  && PIP_NO_CACHE_DIR=1 jaxrl install-sglang

WORKDIR /workspace
# PID 1 ignores a signal that it has no handler for, and has to reap orphans. -s is for `docker run --init`.
ENTRYPOINT ["tini", "-s", "--", "/opt/jaxrl/gpu/launch"]
