"""A server's work on the devices. Every host has one `ServingWorker`, and runs the same commands on it."""

from collections.abc import Callable
from functools import partial

import jax
from etils import epath

from jaxrl.data.text import text_of
from jaxrl.models import weights
from jaxrl.models.checkpoints.names import adapter_names
from jaxrl.models.kernel_checks import check_sampling_kernels
from jaxrl.models.transformer import Params, Transformer
from jaxrl.runs import checkpoints
from jaxrl.samplers.embedded.engine import Engine
from jaxrl.samplers.embedded.spec import SamplerSpec
from jaxrl.trainer.base_model import BaseModel
from jaxrl.weights.manager import error_text
from jaxrl.weights.publisher import served_weight
from jaxrl.weights.subscriber import Subscriber


def merged_model(base: BaseModel) -> Transformer:
    """The model as it is served, with no adapters of its own."""
    return Transformer(base.model.arch, base.model.layout)


class ServingWorker:
    """The devices keep only the sampler's copy of the weights. The engine asks for a new one when it restarts."""

    def __init__(self, base: BaseModel) -> None:
        self._base = base
        self._model = merged_model(base)
        self._subscriber = Subscriber(self._model)
        self._read_weights: Callable[[], Params]
        if base.config.model.dtype == "float32" and self._model.layout.platform != "cpu":
            jax.config.update("jax_default_matmul_precision", "highest")  # the default rounds the operands

    def build(self, spec: SamplerSpec, checkpoint: epath.Path | None) -> None:
        """Builds the engine. Its first weights are those of `checkpoint`, as far as that has them."""
        check_sampling_kernels(self._model)
        self._read_weights = partial(self._read_first, checkpoint)
        self._engine = Engine(self._model, spec, lambda: self._read_weights(), partial(text_of, self._base.tokenizer))

    def engine(self) -> Engine:
        return self._engine

    def read_version(self, store: str, version: str) -> str:
        """Reads this host's part of the engine's next weights. Returns what went wrong, or ""."""
        try:
            self._subscriber.read(store, version)
        except Exception as error:  # A store can raise anything, and the server goes on with the weights that it has.
            return error_text(error) or repr(error)
        self._read_weights = self._subscriber.on_devices
        return ""

    def _read_first(self, checkpoint: epath.Path | None) -> Params:
        """Goes a weight at a time, so that the devices never hold the whole model in float32."""
        model = self._base.model
        names = [name for name, weight in model.weights.items() if weight.adapter]
        adapters = checkpoints.read_params(checkpoint, weights.describe(model, names)) if checkpoint and names else {}
        served = {}
        for name, weight in self._model.weights.items():
            described = weights.describe(model, [name])
            if checkpoint and model.is_trained(name):
                stored = checkpoints.read_params(checkpoint, described)
            else:
                stored = weights.load(model, self._base.pretrained, described)
            cast = jax.jit(partial(served_weight, model, name), out_shardings=model.layout.sharding(*weight.axes))
            stored |= {key: adapters[key] for key in adapter_names(name) if key in adapters}
            served[name] = cast(stored).block_until_ready()
        return served
