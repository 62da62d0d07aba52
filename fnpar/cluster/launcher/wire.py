"""One call between launchers, in which each proves the job's secret before it says anything else.

    node 0:  greeting, challenge
    caller:  challenge, proof
    node 0:  proof
    caller:  report, seal
    node 0:  order, seal

A call's key is the HMAC of both challenges under the secret. Proofs and seals are HMACs under that
key, each with a label of its own, so that none serves in another place or another call. Nothing
is encrypted.
"""

import dataclasses
import hmac
import secrets
import socket
import time

_NAME = b"fnpar launcher "
_GREETING = _NAME + b"2\n"  # The number goes up when the messages change.
_SIZE = 32  # Of a challenge, and of an HMAC.
_LONGEST_MESSAGE = 1 << 24


class Unproven(ConnectionError):
    """The other end has not proved that it has the same secret."""


class OtherVersion(ConnectionError):
    """The other end is a launcher whose messages differ from ours."""


@dataclasses.dataclass
class Call:
    """One end of a call.

    Attributes:
        line: Its socket.
        port: The job's, so that a user's jobs, which may share a secret, cannot be crossed.
        deadline: When to give up on the whole call, on the monotonic clock.
    """

    line: socket.socket
    port: int
    deadline: float
    _key: bytes = dataclasses.field(default=b"", repr=False)

    def answer(self, secret: bytes) -> None:
        """Node 0's part. It reads 64 bytes, and shows a stranger nothing made from the secret."""
        ours = secrets.token_bytes(_SIZE)
        self._write(_GREETING + ours)
        theirs, proof = self._read(_SIZE), self._read(_SIZE)
        self._derive(secret, ours + theirs)
        if not hmac.compare_digest(proof, self._sign(b"caller")):
            self._write(bytes(_SIZE))  # Which tells this from a call that was cut.
            raise Unproven("it has another secret")
        self._write(self._sign(b"node 0"))

    def hear_greeting(self) -> None:
        greeting = self._read(len(_GREETING))
        if not greeting.startswith(_NAME):
            raise ConnectionError("another program listens there")
        if greeting != _GREETING:
            raise OtherVersion("it runs another version of fnpar")

    def prove(self, secret: bytes) -> None:
        """The caller's part, after the greeting."""
        ours = secrets.token_bytes(_SIZE)
        self._derive(secret, self._read(_SIZE) + ours)
        self._write(ours + self._sign(b"caller"))
        self._require(b"node 0")

    def send(self, label: bytes, message: bytes) -> None:
        self._write(len(message).to_bytes(4) + message + self._sign(label, message))

    def receive(self, label: bytes) -> bytes:
        length = int.from_bytes(self._read(4))
        if length > _LONGEST_MESSAGE:
            raise ConnectionError(f"its message has {length:,} bytes")
        message = self._read(length)
        self._require(label, message)
        return message

    def _derive(self, secret: bytes, challenges: bytes) -> None:
        self._key = hmac.digest(secret, self.port.to_bytes(2) + challenges, "sha256")

    def _sign(self, label: bytes, message: bytes = b"") -> bytes:
        return hmac.digest(self._key, label + b"\0" + message, "sha256")

    def _require(self, label: bytes, message: bytes = b"") -> None:
        if not hmac.compare_digest(self._read(_SIZE), self._sign(label, message)):
            raise Unproven("it has another secret")

    def _write(self, data: bytes) -> None:
        self._set_timeout()
        self.line.sendall(data)

    def _read(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            self._set_timeout()
            if not (chunk := self.line.recv(count - len(data))):
                raise ConnectionError("it hung up")
            data += chunk
        return bytes(data)

    def _set_timeout(self) -> None:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self.line.settimeout(left)
