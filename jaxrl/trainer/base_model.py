"""The model that a run starts from, before any weight is read."""

from dataclasses import dataclass
from functools import cached_property

from jaxrl.config import Config
from jaxrl.models.source import Source
from jaxrl.models.transformer import Transformer
from jaxrl.planning.shapes import build_model


@dataclass
class BaseModel:
    """Opened on first use, which may download it. On host 0, the `Setup` and the `Worker` share one."""

    config: Config

    @cached_property
    def source(self) -> Source:
        return Source(self.config.model.path)

    @cached_property
    def model(self) -> Transformer:
        return build_model(self.config, self.source.arch)
