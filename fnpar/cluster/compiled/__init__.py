"""The compilation cache, by which a restart compiles nothing on any rank.

JAX's persistent cache names each program after its lowered text, the compiler, its flags and the
devices. `keeper` connects that cache to a `store` of private, checked files, and `settings` decides
whether to use them.
"""

from fnpar.cluster.compiled.settings import start

__all__ = ["start"]
