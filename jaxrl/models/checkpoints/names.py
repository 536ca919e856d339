"""Maps our stacked weights to a checkpoint's tensors.

A weight's *stored* tensors are one for each layer and expert. The *published* tensors are those that a model's files
hold: the same, except where the family fuses them.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from jaxrl.models.checkpoints.fused import Fused
from jaxrl.models.parts.weight import Weight

Index = tuple[int, ...]  # of a tensor in a weight's stack
# Given a weight's name, gets ready to read it, and returns the function that gives each of its stored tensors.
OpenWeight = Callable[[str], Callable[[Index], np.ndarray]]


def stacked_axes(weight: Weight) -> list[str | None]:
    """The weight's leading axes, along which a checkpoint has separate tensors."""
    return [axis for axis in weight.axes if axis in ("layers", "experts")]


def tensor_shape(weight: Weight) -> tuple[int, ...]:
    """The shape of each of the weight's stored tensors."""
    return weight.shape[len(stacked_axes(weight)) :]


def expert_at(weight: Weight, index: Index) -> int | None:
    """The expert that a stored tensor belongs to, if any."""
    return index[-1] if "experts" in weight.axes else None


def adapter_names(name: str) -> tuple[str, str]:
    """The names that LoRA's A and B have beside the weight `name`, if it has them."""
    stem = name.removesuffix("weight")
    return f"{stem}lora_a", f"{stem}lora_b"


def stored_tensors(name: str, weight: Weight) -> Iterator[tuple[Index, str]]:
    """Yields the stored tensors of one of our weights: each one's index in the stack, and its name."""
    axes = stacked_axes(weight)
    for index in itertools.product(*map(range, weight.shape[: len(axes)])):
        stored = f".{_unnumbered(name, weight)}"  # the dot lets a name that starts with `layers.` match too
        for axis, place in zip(axes, index, strict=True):
            number = weight.layers[place] if axis == "layers" and weight.layers else place
            stored = stored.replace(f".{axis}.", f".{axis}.{number}.")
        yield index, stored[1:]


def with_slots(weights: Mapping[str, Weight], fusions: Sequence[Fused]) -> dict[str, Weight]:
    """The same weights, with a `slot` for each that is a part of one of `fusions`."""
    placed = dict(weights)
    for fused in fusions:
        groups: dict[object, dict[str, str]] = defaultdict(dict)
        for name, weight in weights.items():
            stored = _unnumbered(name, weight)
            if part := fused.part_in(stored):
                groups[stored.removesuffix(part), weight.layers][part] = name
        for names in groups.values():
            if len(names) < len(fused.parts):
                raise ValueError(f"{fused.name} joins {fused.parts}, but the model has only {list(names.values())}.")
            heights = [tensor_shape(weights[names[part]])[0] for part in fused.parts]
            for part, name in names.items():
                placed[name] = dataclasses.replace(weights[name], slot=fused.slot(part, heights))
    return placed


def publish(weights: Mapping[str, Weight], open_weight: OpenWeight) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each published tensor and its name. Only the weights that share tensors are open at once."""
    groups: dict[object, dict[str, Weight]] = defaultdict(dict)
    for name, weight in weights.items():
        if not weight.adapter:
            key = weight.slot.tensor_name(_unnumbered(name, weight)) if weight.slot else name
            groups[key, weight.layers][name] = weight
    for group in groups.values():
        yield from _publish_group(group, open_weight)


def published_tensors(weights: Mapping[str, Weight], values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`publish`, for weights that are all in memory."""
    tensors = publish(weights, lambda name: np.asarray(values[name]).__getitem__)
    return {name: np.ascontiguousarray(value) for name, value in tensors}


def _publish_group(group: Mapping[str, Weight], open_weight: OpenWeight) -> Iterator[tuple[str, np.ndarray]]:
    readers = {name: open_weight(name) for name in group}
    name, weight = next(iter(group.items()))
    slot = weight.slot
    if slot is None:
        yield from ((stored, readers[name](index)) for index, stored in stored_tensors(name, weight))
        return

    def joined(index: Index) -> np.ndarray:
        parts = [(group[name].slot, read(index)) for name, read in readers.items()]
        whole = np.empty((slot.total_rows, *tensor_shape(weight)[1:]), parts[0][1].dtype)
        for place, values in parts:
            assert place
            whole[place.as_slice] = values
        return whole.T if slot.fused.transposed else whole

    indices = defaultdict(list)
    for index, stored in stored_tensors(name, weight):
        indices[slot.tensor_name(stored, expert_at(weight, index))].append(index)
    for published, held in indices.items():
        yield published, np.stack([joined(index) for index in held]) if "experts" in weight.axes else joined(held[0])


def _unnumbered(name: str, weight: Weight) -> str:
    """The weight's name in checkpoints, without the numbers of layer and expert."""
    return weight.stored or (name if name.startswith("lm_head") else f"model.{name}")
