"""The keys of a trainer and its fleet. They reach the hosts as the other variables do, in a private file."""

import os
import secrets
from pathlib import Path

from jaxrl.secrets import API_KEY_VARIABLE
from jaxrl_sglang import ADMIN_KEY_VARIABLE


def fleet_keys(folder: Path | None) -> dict[str, str]:
    """Those of this environment, or else new ones. A dry run has no `folder`, and keeps none."""
    return {
        ADMIN_KEY_VARIABLE: os.environ.get(ADMIN_KEY_VARIABLE) or _kept_key(folder),
        # No one needs this one. It keeps the servers' chat routes closed.
        API_KEY_VARIABLE: os.environ.get(API_KEY_VARIABLE) or secrets.token_hex(24),
    }


def _kept_key(folder: Path | None) -> str:
    """A launcher that takes over must give a new slice the key that the running ones have."""
    if not folder:
        return ""
    file = folder / "key"
    file.touch(0o600)
    if not file.read_text():
        file.write_text(secrets.token_hex(24))
    return file.read_text()
