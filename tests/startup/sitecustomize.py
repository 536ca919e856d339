"""Python runs this first in every process that a test starts: `conftest.py` puts this folder on their path."""

import gc
import importlib.util

gc.set_threshold(20_000)  # as in conftest.py

# jaxrl does not depend on torch, but transformers spends seconds importing it wherever it finds it. A plain
# `import torch` still works, so the tests that forbid one can still fail.
find_spec = importlib.util.find_spec
if not find_spec("sglang"):
    importlib.util.find_spec = lambda name, package=None: None if name == "torch" else find_spec(name, package)
