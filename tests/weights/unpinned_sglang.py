"""Runs in SGLang's environment, as `python` would run `-m MODULE ARGS`, but with no memory pinned.

SGLang's LoRA path pins its small index tensors, which torch can do only with a GPU.
"""

import runpy
import sys

import torch


class Unpinned(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.pin_memory:
            return args[0]
        return function(*args, **{key: value for key, value in (kwargs or {}).items() if key != "pin_memory"})


if __name__ == "__main__":
    del sys.argv[:2]
    with Unpinned():
        runpy.run_module(sys.argv[0], run_name="__main__")
