"""Seeing through exception groups."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from exceptiongroup import BaseExceptionGroup


def leaves(error: BaseException) -> list[BaseException]:
    """The errors in `error` that are not groups."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [error]


def is_keyboard_interrupt(error: BaseException) -> bool:
    return any(isinstance(leaf, KeyboardInterrupt) for leaf in leaves(error))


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
