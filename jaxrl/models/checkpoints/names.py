"""Maps our stacked weights to a checkpoint's tensors, of which each layer and each expert has its own."""

import itertools
from collections.abc import Iterator

from jaxrl.models.parts.weight import Weight


def stacked_axes(weight: Weight) -> list[str | None]:
    """The weight's leading axes, along which a checkpoint has separate tensors."""
    return [axis for axis in weight.axes if axis in ("layers", "experts")]


def stored_tensors(name: str, weight: Weight) -> Iterator[tuple[tuple[int, ...], str]]:
    """Yields the checkpoint's tensors for one of our weights: each one's index in the stack, and its name."""
    axes = stacked_axes(weight)
    usual_name = name if name.startswith("lm_head") else f"model.{name}"
    for index in itertools.product(*map(range, weight.shape[: len(axes)])):
        stored = f".{weight.stored or usual_name}"  # the dot lets a name that starts with `layers.` match too
        for axis, place in zip(axes, index, strict=True):
            number = weight.layers[place] if axis == "layers" and weight.layers else place
            stored = stored.replace(f".{axis}.", f".{axis}.{number}.")
        yield index, stored[1:]
