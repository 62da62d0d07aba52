"""One HTML page about runs, from their folders. Nothing here imports JAX."""

from fnpar.reporting.numbers import counted

__all__ = ["counted", "folders", "page"]
