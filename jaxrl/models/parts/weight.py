"""Descriptions of weights. Modules are built from these, and arrays take their place when a pass binds the module."""

from dataclasses import dataclass, replace
from typing import TypeVar

from flax import nnx
from jaxtyping import Array, Float

from jaxrl.config import ModelConfig
from jaxrl.models.checkpoints.fused import Slot
from jaxrl.parallel.sharding import Axes

ModuleT = TypeVar("ModuleT", bound=nnx.Module)


@dataclass(frozen=True)
class Weight:
    """A weight's shape, its logical axes, and how it is stored and trained."""

    shape: tuple[int, ...]
    axes: Axes
    precise: bool = False  # stays float32 whatever the compute type
    decayed: bool = True  # takes weight decay
    adapter: bool = False  # LoRA's, and so in no Hugging Face checkpoint
    trained: bool = True  # false if no gradient reaches it
    integer: bool = False  # a table of experts: int32 whatever the compute type
    layers: tuple[int, ...] = ()  # the layers in its stack, if only some have it
    stored: str = ""  # its name in checkpoints, where that does not follow from ours
    slot: Slot | None = None  # its place in a fused tensor


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters (arXiv 2106.09685): W + (alpha / rank) B A. A rank of 0 means none."""

    rank: int = 0
    alpha: float = 1.0
    modules: tuple[str, ...] = ()  # the ends of the paths of the projections that get one; empty for all

    @staticmethod
    def of(config: ModelConfig) -> "Lora":
        return Lora(config.lora_rank, config.lora_alpha, tuple(config.lora_modules))

    @property
    def scale(self) -> float:
        return self.alpha / max(self.rank, 1)


NO_LORA = Lora()


def param(
    shape: tuple[int, ...],
    *axes: str | None,
    precise: bool = False,
    decayed: bool = True,
    adapter: bool = False,
    trained: bool = True,
    integer: bool = False,
    layers: tuple[int, ...] = (),
) -> nnx.Param:
    """Declares a module's weight. The arguments are the fields of `Weight`."""
    return nnx.Param(Weight(shape, axes, precise, decayed, adapter, trained, integer, layers))


def frozen(module: ModuleT) -> ModuleT:
    """Marks all of a module's weights as ones that no gradient reaches."""
    for _, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param):
            node.set_value(replace(node.get_value(), trained=False))
    return module


class Matrix(nnx.Module):
    """A weight that its owner multiplies by in its own way. Calling it returns the array."""

    def __init__(self, shape: tuple[int, ...], *axes: str | None) -> None:
        self.axes = axes
        self.weight = param(shape, *axes)

    def __call__(self) -> Float[Array, "*experts rows columns"]:
        return self.weight.get_value()
