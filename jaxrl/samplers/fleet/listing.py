"""`rollout.urls_file`: files that list servers, and change as the fleet does."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress

from etils import epath

from jaxrl.config.conflicts import is_server_url
from jaxrl.errors import UserError

log = logging.getLogger("jaxrl")


class Listing:
    """When called, gives the `fixed` URLs and those in the files that match `pattern` now.

    The first reading refuses a bad file. Later ones keep the last good list, so that a typo cannot end a run.
    """

    def __init__(self, fixed: tuple[str, ...], pattern: str) -> None:
        self._fixed = fixed
        self._pattern = pattern
        self._last_error = ""  # so that each is logged once
        self._urls = self._read()

    def __call__(self) -> list[str]:
        try:
            self._urls = self._read()
            self._last_error = ""
        except UserError as error:
            if str(error) != self._last_error:
                log.warning("%s The list of servers stays as it was.", error)
            self._last_error = str(error)
        return self._urls

    def _read(self) -> list[str]:
        urls = list(self._fixed)
        try:
            for file in self._files():
                with suppress(FileNotFoundError, IsADirectoryError):  # A fleet that stops removes its file.
                    urls += _urls_in(file)
        except UserError:
            raise
        except Exception as error:  # a bucket's errors share no narrower class
            raise UserError(f"Cannot read rollout.urls_file {self._pattern}: {error}.") from error
        return list(dict.fromkeys(url.rstrip("/").lower() for url in urls))

    def _files(self) -> list[epath.Path]:
        path = epath.Path(self._pattern).expanduser()
        files = path.parent.glob(path.name) if self._pattern and path.parent.exists() else []
        # As in a shell, `*` leaves out hidden files: editors' copies, and lists that are still being written.
        return sorted(file for file in files if path.name.startswith(".") or not file.name.startswith("."))


def _urls_in(file: epath.Path) -> Iterator[str]:
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8, without compression.") from None
    for number, line in enumerate(text.splitlines(), 1):
        for entry in re.findall(r"""[^\s,;"']+""", line.partition("#")[0]):
            url = f"http://{entry}" if re.fullmatch(r"[^/]+:\d+/?", entry) else entry
            if not is_server_url(url):
                raise UserError(f"{file}, line {number}: {entry!r:.80} is not of the form http://host:port.")
            yield url
