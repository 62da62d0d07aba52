"""Sends the largest values of each leaf, and keeps the rest for later.

`rule` says what happens in an exchange. `chunks` cuts a leaf up, `selection` finds each chunk's
largest values, and `messages` packs them. `bundles` does all that for leaves that are alike.
"""

from fnpar.rules._top_k.rule import top_k

__all__ = ["top_k"]
