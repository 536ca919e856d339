"""jaxrl's plugin for SGLang, and the weight store that both sides use. It needs no JAX."""

# The version of the messages between the trainer and the plugin. A trainer refuses a server that has another.
PROTOCOL = 1
SGLANG_VERSION = "0.5.23"  # the plugin hooks private methods
ADMIN_KEY_VARIABLE = "JAXRL_SGLANG_ADMIN_KEY"
# Set on a server that only jaxrl talks to: routed experts are then sent in the smallest type that holds them.
NARROW_ROUTES_VARIABLE = "JAXRL_NARROW_ROUTES"
# How a server starts its processes, in place of `spawn`. On a CPU, `fork` saves each of them importing SGLang again.
START_METHOD_VARIABLE = "JAXRL_SGLANG_START_METHOD"
# Marks the `model_path` of a weight update as a version in a store.
VERSION_PREFIX = "jaxrl:"
