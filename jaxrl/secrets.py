"""Environment variables that hold secrets. The launchers pass them on, and keep their values out of command lines."""

import os
from collections.abc import Iterable, Sequence

from jaxrl.errors import UserError
from jaxrl_sglang import ADMIN_KEY_VARIABLE

API_KEY_VARIABLE = "JAXRL_API_KEY"  # of the chat routes of `jaxrl serve`
SECRETS = ("HF_TOKEN", "WANDB_API_KEY", ADMIN_KEY_VARIABLE, API_KEY_VARIABLE)

_SECRET_NAME_PARTS = ("KEY", "TOKEN", "SECRET", "PASSWORD")
_MIN_SECRET_CHARS = 8  # A shorter value could occur in a flag by chance.


def refuse_secrets(words: Sequence[str], other_variables: Iterable[str] = ()) -> None:
    """Raises UserError if a word of a command line holds a secret's value.

    The secrets are the variables in SECRETS, and those of `other_variables` that are named like one.
    """
    named_like_secrets = [name for name in other_variables if any(part in name.upper() for part in _SECRET_NAME_PARTS)]
    for name in (*SECRETS, *named_like_secrets):
        secret = os.environ.get(name, "")
        if len(secret) >= _MIN_SECRET_CHARS and any(secret in word for word in words):
            raise UserError(f"A flag holds the value of {name}, which others could read there. Leave it out.")
