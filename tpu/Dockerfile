# The image for GKE. Its context is the bundle that `tpu/launch gke` writes: jaxrl, and the user's files.
FROM python:3.12-bookworm
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
WORKDIR /
COPY . /jaxrl-pod
RUN UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 UV_COMPILE_BYTECODE=1 bash /jaxrl-pod/src/tpu/worker.sh set-up
# PID 1 ignores a signal that it has no handler for, and has to reap orphans.
ENTRYPOINT ["tini", "-s", "--", "bash", "/jaxrl-pod/src/tpu/worker.sh", "container"]
