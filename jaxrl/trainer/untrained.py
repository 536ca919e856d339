"""Decides whether the evaluation of the untrained model can wait until after step 1."""

from jaxrl.config import Config
from jaxrl.models.transformer import Transformer
from jaxrl.planning.estimate import room_for_sampler
from jaxrl.planning.footprint import footprint_of
from jaxrl.planning.sampler_size import sampler_memory
from jaxrl.samplers.embedded.spec import SamplerSpec


def can_read_untrained_again(config: Config, model: Transformer, embedded: SamplerSpec | None, capacity: float) -> bool:
    """Whether the weights that step 1 replaces will still be there to read, and fit on devices of `capacity` bytes."""
    if config.model.init_from:  # They belong to another run, which may delete them.
        return False
    if embedded is None or model.layout.platform == "cpu":  # They take the gradients' room, which is free.
        return True
    # They lie beside the sampler's own copy, and are gone before its cache is made.
    sampler, _ = sampler_memory(model, embedded)
    needed = 4 * footprint_of(model, model.layout).trained + sampler["sampler_weights"] + sampler["activations"]
    return needed <= room_for_sampler(config, model, capacity)
