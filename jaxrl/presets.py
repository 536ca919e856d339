"""The public name of `jaxrl.config.presets`, which recipes import."""

from jaxrl.config.presets import BOXED_PROMPT_TEMPLATE, choose, on_laptop

__all__ = ["BOXED_PROMPT_TEMPLATE", "choose", "on_laptop"]
