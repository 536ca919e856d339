"""The public name of `jaxrl.config.flags`."""

from jaxrl.config.flags import load_config, parse_value

__all__ = ["load_config", "parse_value"]
