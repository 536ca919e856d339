"""Where a server listens, and the file in which it says so."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from etils import epath

from jaxrl.errors import UserError
from jaxrl.files import write_atomically


@dataclass(frozen=True)
class Address:
    host: str
    port: int  # 0 for any that is free
    advertise: str | None  # this machine's name in the URL
    list_file: str | None

    def bind(self) -> socket.socket:
        """Takes the port, so that a mistake shows before the weights load. Connections are refused until it listens."""
        if self.list_file:
            epath.Path(self.list_file).expanduser().parent.mkdir(parents=True, exist_ok=True)
        taken = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        try:
            self._bind_alone(taken)
        except (OSError, OverflowError) as error:
            taken.close()
            raise UserError(f"Cannot listen on {self.host}, port {self.port}: {error}") from None
        return taken

    def listen(self, bound: socket.socket) -> None:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that the next server can follow at once
        bound.listen()

    def url_of(self, bound: socket.socket) -> str:
        name = self.advertise or (socket.getfqdn() if ip_of(bound).is_unspecified else self.host)
        return f"http://{f'[{name}]' if ':' in name else name}:{bound.getsockname()[1]}"

    @contextmanager
    def listed(self, url: str) -> Iterator[None]:
        """Keeps `url` in the list file, if there is one, for a trainer's `rollout.urls_file`."""
        if not self.list_file:
            yield
            return
        file = epath.Path(self.list_file).expanduser()
        write_atomically(file, f"{url}\n".encode())
        try:
            yield
        finally:
            file.unlink(missing_ok=True)

    def _bind_alone(self, unbound: socket.socket) -> None:
        """Two sockets with SO_REUSEADDR can both bind until one listens, so that is only for a port that needs it."""
        try:
            unbound.bind((self.host, self.port))
        except OSError:  # An earlier server's connections may still be closing.
            unbound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            unbound.bind((self.host, self.port))


def ip_of(bound: socket.socket) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(bound.getsockname()[0])
