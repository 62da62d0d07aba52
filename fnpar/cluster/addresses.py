"""Network addresses: reading HOST:PORT, and choosing what to listen on."""

import ipaddress
import socket
from typing import NamedTuple

from fnpar._errors import UsageError

LOOPBACK = "127.0.0.1"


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

    def for_listening(self) -> "Address":
        """This address if it is numeric, and else the same port on every interface.

        A host's own name often resolves to loopback for itself alone, where no other could call.
        """
        if _as_ip(self.host):
            return self
        return Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", self.port)

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def resolved(self) -> "Address":
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        hosts = sorted((str(entry[4][0]) for entry in found), key=lambda host: ":" in host)
        return Address(hosts[0], self.port)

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


def _as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
