"""Reinforcement learning for language models in JAX. docs/api.md describes `train` and `open_run`."""

from typing import TYPE_CHECKING

__all__ = ["open_run", "train"]

if TYPE_CHECKING:
    from jaxrl.api import open_run, train
else:

    def __getattr__(name: str) -> object:
        """Imports the API on first use, so that importing a part such as `jaxrl.losses` loads only that part."""
        if name not in __all__:
            raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
        from jaxrl import api

        return getattr(api, name)
