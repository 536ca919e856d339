"""What the peers' sides share: arrays in, and each method's value and gradient out. Runs in the peer's environment."""

import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace

import numpy as np
import torch

Method = Callable[[SimpleNamespace], torch.Tensor]


def write_results(version: str, methods: Mapping[str, Method]) -> None:
    """Runs `methods` on the arrays in the file that the first argument names, and saves the results in the second."""
    results = {"version": np.array(version)}
    for name, method in methods.items():
        x = SimpleNamespace(**{key: torch.tensor(value) for key, value in np.load(sys.argv[1]).items()})
        inputs = x.logits.requires_grad_(), x.values.requires_grad_()
        x.logprobs = x.logits.log_softmax(-1).gather(-1, x.targets[..., None])[..., 0]
        value = method(x)
        results[f"value:{name}"] = value.detach().numpy()
        if value.requires_grad:
            grads = torch.autograd.grad(value, inputs, materialize_grads=True)
            results[f"gradient:{name}"] = torch.cat([grad.flatten() for grad in grads]).numpy()
    np.savez(sys.argv[2], **results)
