"""Network addresses: reading HOST:PORT, and choosing what to listen on."""

import errno
import ipaddress
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from fnpar._errors import UsageError
from fnpar.cluster.console import say

LOOPBACK = "127.0.0.1"
_OWN_NAME = "127.0.1.1"  # What Debian and Ubuntu resolve a host's own name to.


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, *, source: str) -> "Address":
        """Reads HOST:PORT or [IPV6]:PORT; `source` names the option or variable for the error."""
        host, _, port = text.rpartition(":")
        host = host.removeprefix("[").removesuffix("]")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise UsageError(
                f"{source} is {text!r}, but must be HOST:PORT with a port from 1 to 65535, "
                "such as 10.0.0.1:29500."
            )
        return cls(LOOPBACK if host == "localhost" else host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def listen(self, timeout: float, *, peer: str | None = None) -> socket.socket:
        """Listens on one address of this host: the first that the name stands for.

        Args:
            timeout: How long to wait for a name to lead here, as a new pod's does after a while.
            peer: Another host of the job; see `resolved`.
        """
        deadline, told = time.monotonic() + timeout, False
        while True:
            try:
                return self._first(
                    lambda one: socket.create_server(one, family=one.family, backlog=1024), peer
                )
            except OSError as error:
                early = isinstance(error, socket.gaierror) or error.errno == errno.EADDRNOTAVAIL
                if _as_ip(self.host) or not early or time.monotonic() > deadline:
                    raise
            if not told:
                say(f"Waiting for the name {self.host} to lead to this host.")
                told = True
            time.sleep(0.5)

    def call(self, timeout: float, *, peer: str | None = None) -> socket.socket:
        """Connects to where `listen` listens, from any host."""
        return self._first(lambda one: socket.create_connection(one, timeout), peer)

    def _first(self, use: Callable[["Address"], socket.socket], peer: str | None) -> socket.socket:
        *earlier, last = self.resolved(peer)
        for address in earlier:
            try:
                return use(address)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:  # Callers would reach whoever has it.
                    raise
        return use(last)

    def resolved(self, peer: str | None = None) -> list["Address"]:
        """The numeric addresses that the name stands for, those of IPv4 first.

        A host's own name often resolves to loopback for itself alone, where no other could call.
        It then stands for the address from which this host reaches `peer`, or else its only one.
        """
        if _as_ip(self.host):
            return [self]
        hosts = _look_up(self.host)
        if outward := [host for host in hosts if not is_loopback(host)]:
            hosts = outward
        elif peer:
            hosts = [Address(_look_up(peer)[0], self.port).local_end()]
        elif _OWN_NAME in hosts or _label(self.host) == _label(socket.gethostname()) != "localhost":
            own = _own_addresses()
            if len(own) > 1:
                raise UsageError(
                    f"On this host the name {self.host} means {hosts[0]}, which no other host can "
                    f"call. Give the address by which they reach it instead: {' or '.join(own)}."
                )
            hosts = own or hosts
        return [Address(host, self.port) for host in hosts]

    def local_end(self) -> str:
        """The address from which this host reaches a numeric address. Sends nothing."""
        with socket.socket(self.family, socket.SOCK_DGRAM) as probe:
            probe.connect(self)
            return probe.getsockname()[0]


def is_loopback(host: str) -> bool:
    address = _as_ip(host)
    return address is not None and address.is_loopback


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _look_up(name: str) -> list[str]:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise UsageError(f"{name!r} is neither a host's name nor its address.") from None
    return sorted((str(entry[4][0]) for entry in found), key=lambda host: ":" in host)


def _label(name: str) -> str:
    return name.partition(".")[0].lower()


def _own_addresses() -> list[str]:
    """This host's addresses on its networks: those of IPv4, if it has any."""
    import psutil

    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = [
        address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and (address := _as_ip(entry.address))
        if not (address.is_loopback or address.is_link_local)
    ]
    return [str(address) for address in [x for x in found if x.version == 4] or found]


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
