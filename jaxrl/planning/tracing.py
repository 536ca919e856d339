"""Traces a run's real programs from shapes alone, for devices that need not be present."""

import importlib.util
import math
import os
import re

import jax
import numpy as np
from jax.experimental import topologies
from jax.stages import Traced, Wrapped

from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.learner.auxiliary import AuxiliaryModels
from jaxrl.learner.packing import Batch, PackingSpec, pack
from jaxrl.learner.settings import StepSettings
from jaxrl.learner.state import describe_auxiliary, describe_frozen, describe_state
from jaxrl.learner.step import jit_train_step
from jaxrl.models.transformer import Transformer


def tpu_devices(topology: str, slices: int = 1) -> list[jax.Device]:
    """Devices of a topology such as `v6e:4x4`, for the TPU compiler. Needs the `tpu` extra but no TPU."""
    if not importlib.util.find_spec("libtpu"):
        raise UserError("Compiling for TPU needs the `tpu` extra.")
    # Without these, libtpu asks the cloud's metadata server what machine it is on.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_ACCELERATOR_TYPE="v5litepod-4")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    paired = {"chip_config_name": "megacore"} if topology.startswith("v4") else {}  # one device for each chip
    return topologies.get_topology_desc(topology, "tpu", num_slices=slices, **paired).devices


def trace_train_step(model: Transformer, config: Config, spec: PackingSpec, step: Wrapped | None = None) -> Traced:
    """Traces the train step, ready to lower and compile.

    Given a learner's own `step`, that need not trace or compile again.
    """
    layout = model.layout
    empty = pack([], [], spec)

    def per_token(x: np.ndarray) -> jax.ShapeDtypeStruct:
        shape = (spec.capacity, *x.shape[1:])
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=layout.sharding(None, "tokens"))

    settings = StepSettings.of(config)
    micro = jax.tree.map(per_token, empty.micro)
    micro = micro._replace(**dict.fromkeys(settings.prepared_fields, micro.sampler_logprobs))
    empty = empty._replace(rejected=empty.lengths if settings.counts_rejections_first else None)
    rest = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.sharding()), empty[1:])
    state = describe_state(model, config)
    frozen = describe_frozen(model, config)
    step = step or jit_train_step(model, AuxiliaryModels.of(model, config), settings)
    return step.trace(state, frozen, Batch(micro, *rest), describe_auxiliary(model, config))


def largest_gather(program: str) -> tuple[int, ...]:
    """The shape of the largest all-gather's result in a compiled program's text."""
    results = re.findall(r"= (.*?) all-gather(?:-start)?\(", program)
    found = [tuple(map(int, dims.split(","))) for result in results for dims in re.findall(r"\w\[([\d,]+)\]", result)]
    return max(found, key=math.prod)
