"""Claims the weight store for a run, and removes the versions that no server needs any more."""

import os
import secrets
from collections.abc import Iterable

from jaxrl.errors import UserError
from jaxrl_sglang.store import Manifest, Store, StoreError


def error_text(error: Exception) -> str:
    """An error's message, without the source locations that tensorstore appends."""
    return str(error).partition(" [")[0]


class StoreManager:
    """Host 0's record of the versions in a store. Creating one claims the store.

    `owner` names the run if the store is outside its own folder, where another run might use it. Otherwise it is empty.
    """

    def __init__(self, url: str, owner: str) -> None:
        self.url = url.rstrip("/") if "://" in url else os.path.abspath(os.path.expanduser(url))
        self.token = secrets.token_hex(8)  # a server that reads this back can read the store
        try:
            self._store = Store(self.url)
            found = (self._store.read_json("store.json") or {}).get("owner")
            if owner and found not in (None, owner):
                raise UserError(
                    f"weights.store {self.url} belongs to another run ({found or 'the one whose folder it is in'}). "
                    "Choose another, or delete its store.json if that run is over."
                )
            self._store.write_json("store.json", {"owner": owner, "token": self.token})
            listed = self._store.keys()
            if "store.json" not in listed:  # A refused listing comes back empty.
                raise StoreError("it cannot be listed, so old versions could not be deleted. Allow listing objects")
            # The version that each is a delta from. What an earlier trainer left, complete or not, is of no use:
            # this one starts with a full version.
            self._bases: dict[str, str | None] = dict.fromkeys(self._store.versions())
        except (ValueError, OSError, StoreError) as error:
            raise UserError(f"Cannot use weights.store {self.url}: {error_text(error)}") from error

    @staticmethod
    def temporary(parent: str) -> "StoreManager":
        """A new store inside `parent`, for an evaluation. Delete it with `remove_all`."""
        return StoreManager(f"{parent.rstrip('/')}/eval-{secrets.token_hex(4)}", "")

    def add(self, manifest: Manifest) -> None:
        """Records a version that has been written."""
        self._bases[manifest.version] = manifest.base

    def unneeded(self, needed: Iterable[str | None]) -> set[str]:
        """All versions but the `needed` ones and those that they are deltas from."""
        left = set(self._bases)
        for version in needed:
            while version in left:
                left.remove(version)
                version = self._bases[version]
        return left

    def remove(self, versions: set[str]) -> None:
        for version in versions:
            self._store.remove(version)
            del self._bases[version]

    def remove_all(self) -> None:
        self._store.clear()
