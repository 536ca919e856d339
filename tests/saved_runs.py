"""Run folders with one checkpoint, made without training, for tests of what reads them."""

import functools
import zlib

import jax
import numpy as np

from jaxrl.config import CheckpointConfig
from jaxrl.flags import load_config
from jaxrl.models import weights
from jaxrl.models.transformer import Rows
from jaxrl.runs import checkpoints, resume
from jaxrl.runs.run_folder import RunFolder
from jaxrl.trainer.base_model import BaseModel
from tests import tiny, tiny_runs

TOKENS = np.arange(128) % tiny.VOCAB


def base_model(path, run_dir, **changes):
    """On one device."""
    settings = {"run_dir": run_dir, "model.path": path} | {key.replace("__", "."): v for key, v in changes.items()}
    base = BaseModel(load_config("dapo", [f"--config.{key}={value}" for key, value in settings.items()]))
    with tiny_runs.on_devices(1):
        _ = base.model
    return base


def loaded(base):
    """All its weights, as NumPy arrays."""
    return jax.device_get(weights.load(base.model, base.pretrained, weights.describe(base.model, base.model.weights)))


def save(base, step_size=0.05):
    """Writes the run of `base`, with noise for its training. Returns all its weights."""
    params = loaded(base)
    trained = {
        name: value + np.random.default_rng(zlib.crc32(name.encode())).normal(0, step_size, value.shape).astype("f")
        for name, value in params.items()
        if base.model.is_trained(name)
    }
    description = resume.describe_run(base.config, base.pretrained.fingerprint(), "")
    folder = RunFolder(base.config.run_dir)
    folder.lock()
    folder.describe(description, None, base.pretrained.folder)
    saver = checkpoints.Saver(folder.path, CheckpointConfig())
    saver.save(1, {"params": jax.device_put(trained)}, {**description, "progress": {"step": 1}})
    saver.wait()
    folder.unlock()
    return params | trained


_programs = {}


def logits(model, params):
    """Of `TOKENS`. Models that are alike share a program."""
    run = _programs.setdefault((model.arch, model.lora), jax.jit(model.logits))
    return run(params, Rows(TOKENS, np.arange(128), np.full(128, 127)))


@functools.cache
def _torch_tokens():
    import torch

    return torch.tensor(TOKENS)[None]


def oracle_logits(oracle):
    return oracle.eval()(input_ids=_torch_tokens()).logits[0].detach().numpy()
