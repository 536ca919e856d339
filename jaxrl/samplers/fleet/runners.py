"""The SGLang MoE runner that routing replay needs. The launchers import this, and so it imports no JAX."""

# What SGLang's default comes to for unquantised experts on every GPU but Blackwell, where it is `flashinfer_trtllm`.
RECORDING_RUNNER = "triton"
