"""The `fnpar` command: arguments in, text out.

A command is a module here with `add_arguments(parser)` and `run(args)`, which returns the exit
code, and one line in `main`. All of them are imported to build the parser, so each imports what is
slow to load inside `run`. That keeps `--help` and the launcher quick, and lets `fnpar.init` tune
the allocator before JAX loads.
"""

__all__ = ["main"]
