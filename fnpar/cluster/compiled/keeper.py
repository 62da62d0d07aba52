"""Serves JAX's persistent cache from a `Store`, and fills the store on every rank.

JAX reads its cache on all ranks, but writes on rank 0 alone. That leaves out other hosts with
folders of their own, and on CPUs every other rank, since each has its own keys. So JAX is given a
path of a kind that is ours, through which we hear each key that it asks for. When it then announces
the end of a compilation, the one new executable of that name is stored under that key.
"""

import contextlib
import dataclasses
import threading
from typing import Any

from fnpar.cluster.compiled.store import Store

_SCHEME = "fnpar://"
_COMPILED = "/jax/core/compile/backend_compile_duration"
_LOADED = "/jax/compilation_cache/cache_hits"


def connect(store: Store, *, least_seconds: float) -> str:
    """Returns what to give JAX as its cache's folder.

    Args:
        store: Where the programs are.
        least_seconds: A program that compiles in less is not stored.
    """
    import jax.monitoring
    from etils import epath

    keeper = _Keeper(store, least_seconds)
    jax.monitoring.register_event_listener(keeper.heard)
    jax.monitoring.register_event_duration_secs_listener(keeper.ended)

    @epath.register_path_cls(_SCHEME)
    class Folder:
        """As much of a path as JAX's cache uses."""

        def __init__(self, _: str) -> None:
            pass

        def joinpath(self) -> "Folder":
            return self

        def __truediv__(self, name: str) -> "_File":
            return _File(keeper, name)

        def mkdir(self, **_: Any) -> None:
            pass

    return f"{_SCHEME}{store.folder}"


@dataclasses.dataclass
class _File:
    keeper: "_Keeper"
    name: str
    content: bytes | None = None

    def exists(self) -> bool:
        self.content = self.keeper.look_up(self.name)
        return self.content is not None

    def read_bytes(self) -> bytes | None:
        return self.content

    def write_bytes(self, _: bytes) -> None:
        """Rank 0 stores its programs as the others do."""


@dataclasses.dataclass
class _Request:
    """A program that a thread is loading or compiling.

    Attributes:
        key: JAX's name for its file, which starts with the name of its module.
        earlier: The executables that were there before.
        wanted: False if it was loaded, or could be mistaken for another thread's.
    """

    key: str
    earlier: list[Any]
    wanted: bool = True

    @property
    def module(self) -> str:
        return self.key.rsplit("-", 2)[0]


@dataclasses.dataclass
class _Keeper:
    store: Store
    least_seconds: float
    _requests: dict[int, _Request] = dataclasses.field(default_factory=dict)
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def look_up(self, key: str) -> bytes | None:
        thread = threading.get_ident()
        with self._lock:
            # JAX asks again before it writes, when the new executable is there already.
            if thread not in self._requests or self._requests[thread].key != key:
                own = self._requests[thread] = _Request(key, _executables())
                for other in self._requests.values():
                    if other is not own and other.module == own.module:
                        own.wanted = other.wanted = False
        return self.store.get(key)

    def heard(self, event: str, **_: Any) -> None:
        if event == _LOADED and (request := self._requests.get(threading.get_ident())):
            request.wanted = False

    def ended(self, event: str, duration_secs: float, **_: Any) -> None:
        from fnpar import _compat

        if event != _COMPILED:
            return
        with self._lock:
            request = self._requests.pop(threading.get_ident(), None)
            if request is None or not request.wanted or duration_secs < self.least_seconds:
                return
            earlier = set(map(id, request.earlier))
            new = [x for x in _executables() if id(x) not in earlier]
        with contextlib.suppress(RuntimeError):  # Not every executable can be serialized.
            new = [x for x in new if x.hlo_modules()[0].name == request.module]
            if len(new) == 1 and (entry := _compat.cache_entry(new[0], duration_secs)):
                self.store.put(request.key, entry)


def _executables() -> list[Any]:
    from jax.extend.backend import backends

    return [x for backend in backends().values() for x in backend.live_executables()]
