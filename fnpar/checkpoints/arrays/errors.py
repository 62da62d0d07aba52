"""Orbax's and TensorStore's failures as plain `OSError`s, told once."""

import asyncio
import contextlib
import errno
import logging
import os
import re
from collections.abc import Awaitable, Iterator
from typing import Any


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """Meanwhile drops Orbax's log records, which repeat as tracebacks any error that it raises."""

    def is_not_orbax(record: logging.LogRecord) -> bool:
        return "orbax/checkpoint" not in record.pathname

    logger = logging.getLogger("absl")
    logger.addFilter(is_not_orbax)
    try:
        yield
    finally:
        logger.removeFilter(is_not_orbax)


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    """TensorStore reports a failed system call as a ValueError with a page of context."""
    try:
        yield
    except Exception as error:  # When reading, Orbax wraps that in a bare Exception.
        cause = error.__cause__ if type(error) is Exception else error
        text = str(cause) if isinstance(cause, ValueError) else ""
        if found := re.search(r"os_error_code='(\d+)'", text):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        if re.match(r"[A-Z_]+: ", text):
            raise OSError(errno.EIO, text.split(" [", 1)[0]) from error
        raise


async def to_the_end(work: Awaitable[Any]) -> Any:
    """After one of its tasks has failed, the others still need the event loop to report to."""
    before = asyncio.all_tasks()
    try:
        return await work
    finally:
        while others := asyncio.all_tasks() - before:
            await asyncio.gather(*others, return_exceptions=True)
