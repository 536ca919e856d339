"""Runs in SGLang's environment: `python sglang_models.py JOBS.json`.

For each job, SGLang builds its own model from dummy weights and loads a version from a store through the plugin. It
then loads the folder's files, as it would without the plugin, and every parameter that this changes is reported. Each
rank of each job is a fork of this process, which imports SGLang once.
"""

import importlib
import json
import multiprocessing
import os
import re
import sys
import traceback
from pathlib import Path

import torch
from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.benchmark import one_batch  # noqa: E402
from sglang.srt.model_loader.weight_utils import initialize_dummy_weights  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402

from jaxrl_sglang import hooks  # noqa: E402


def build(arguments, rank):
    server_args = prepare_server_args(arguments)
    server_args.resolve_once()
    ranks = one_batch.SpawnRanks(world_rank=rank, gpu_id=0)
    one_batch.publish(server_args, role="scheduler", ranks=ranks)
    one_batch._init_process_global_configs()
    config = one_batch.ModelConfig.from_server_args(server_args)
    one_batch.bootstrap.init_parallel_runtime(server_args=server_args, device="cpu", dist_port=0)
    one_batch.bootstrap.init_layer_runtime(model_config=config)
    return one_batch.ModelRunner(
        model_config=config, mem_fraction_static=0.5, gpu_id=0, nccl_port=0, server_args=server_args
    )


def state(model):
    """Its parameters and buffers, and what it works out from them after a load, such as latent attention's factors."""
    found = dict(model.state_dict()) | dict(model.named_buffers())
    for path, module in model.named_modules():
        found |= {f"{path}.{name}": value for name, value in vars(module).items() if isinstance(value, torch.Tensor)}
    return {name: value.clone() for name, value in found.items()}


def is_text(name):
    """A tiny tower has the names of our transformers, which SGLang's may not know."""
    return not re.search("vision|visual|multi_modal", name)


def compare(job, rank):
    runner = build(job["arguments"], rank)
    loaded, message = runner.weight_updater.update_weights_from_disk(job["version"], "auto")
    if not loaded:
        return {"refused": message}
    synced = state(runner.model)
    initialize_dummy_weights(runner.model)
    loaded, message = runner.weight_updater.update_weights_from_disk(job["folder"], "auto", is_text)
    assert loaded, message
    return {
        "class": type(runner.model).__name__,
        "differing": [name for name, value in state(runner.model).items() if not torch.equal(value, synced[name])],
        "held": sum(block.nbytes for block in hooks._slices.blocks.values()),
    }


def run_rank(job, rank, out):
    os.environ.update(job["environment"])
    try:
        result = compare(job, rank)
    except BaseException:
        result = {"error": traceback.format_exc()}
    out.write_text(json.dumps(result))


if __name__ == "__main__":
    importlib.import_module("sglang.srt.models.registry")  # imports every model, which no fork should repeat
    file = Path(sys.argv[1])
    for name, job in json.loads(file.read_text()).items():
        outs = [file.with_name(f"{name}.{rank}.json") for rank in range(job["ranks"])]
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=run_rank, args=(job, rank, out)) for rank, out in enumerate(outs)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(60)
            process.kill()
