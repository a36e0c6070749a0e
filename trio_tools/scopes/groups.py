"""Nurseries that add no exception group of their own."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from exceptiongroup import BaseExceptionGroup


@asynccontextmanager
async def open_plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery out of which a lone error comes as itself. Several errors still come as a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        errors = [error for error in group.exceptions if not isinstance(error, trio.Cancelled)]
        if len(errors) > 1:
            raise
        lone = (errors or group.exceptions)[0]
    context = lone.__context__
    try:
        raise lone
    finally:
        lone.__context__ = context
        del lone, context, errors
