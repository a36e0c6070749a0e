"""Keeping a command's output: its ends in memory and, when it is long, all of it in a file."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import takewhile
from typing import BinaryIO

from ..processes import ScratchFolder
from ..results import OutputBuffer, TextLimit
from .screen import Screen

MIB = 1024 * 1024
FILE_LIMIT = 64 * MIB
SESSION_LIMIT = 1024 * MIB


class OutputFiles:
    """One session's files of output. They are removed when `exits` unwinds."""

    def __init__(self, text_limit: TextLimit, exits: AsyncExitStack) -> None:
        self.room = SESSION_LIMIT
        self._text_limit = text_limit
        self._exits = exits
        self._folder: ScratchFolder | None = None
        self._count = 0
        self._paths: dict[tuple[int, int], str] = {}

    def may_be_cut(self, text: str) -> bool:
        """From half the limit, since the rest of a result needs room too."""
        size = len(text.encode())
        return (
            size > min(self._text_limit.bytes // 2, MIB // 2)
            or text.count("\n") > self._text_limit.lines // 2
        )

    def folder(self) -> ScratchFolder:
        # An unconfined command can remove it.
        if self._folder is None or not os.path.isdir(self._folder.path):
            self._folder = ScratchFolder()
            self._exits.push_async_callback(self._folder.aclose)
        return self._folder

    def first_copy(self, path: str, size: int, checksum: int) -> str:
        """The first file that holds this output, so that a repeated command gives the very same result."""
        with suppress(KeyError, OSError):
            first = self._paths[size, checksum]
            if os.lstat(first).st_size == size:
                return first
        self._paths[size, checksum] = path
        return path

    def create(self) -> tuple[str, BinaryIO]:
        folder = self.folder()
        self._count += 1
        name = f"output-{self._count}.txt"
        # By descriptor and exclusively, so that no link that a command made is followed.
        opener = partial(os.open, mode=0o600, dir_fd=folder.fd)
        return os.path.join(folder.path, name), open(name, "xb", buffering=0, opener=opener)


class Transcript:
    """What one command has shown. Text that is final, and has not been taken, also goes to `on_text`."""

    def __init__(self, files: OutputFiles, on_text: Callable[[str], None]) -> None:
        self._screen = Screen()
        self._files = files
        self._on_text = on_text
        self._unread = OutputBuffer(MIB)
        self._read_early = ""  # What the screen still held when it was last read.
        self._unsaved = ""
        self._path: str | None = None
        self._file: BinaryIO | None = None
        self._size = self._checksum = 0
        self._problem: str | None = None

    def write(self, output: str) -> None:
        self._keep(self._screen.write(output))

    def close(self) -> None:
        held = self._screen.held
        self._screen = Screen()
        self._keep(held)
        if self._file is not None and self._path is not None:
            self._file.close()
            self._path = self._files.first_copy(self._path, self._size, self._checksum)

    @property
    def unread(self) -> str:
        """The final text since the last `take`; past 1 MiB, its head and tail."""
        return self._unread.getvalue()

    @property
    def unfinished(self) -> str:
        """What follows that, and may still be redrawn."""
        held = self._screen.held
        return held[self._already_read(held) :]

    def take(self) -> str:
        text = self.unread + self.unfinished
        self._unread = OutputBuffer(MIB)
        self._read_early = self._screen.held
        return text

    def _already_read(self, text: str) -> int:
        """How much of its start the reader has had. A line that was redrawn since is new as a whole."""
        if text.startswith(self._read_early):
            return len(self._read_early)
        lines = zip(text.split("\n")[:-1], self._read_early.split("\n")[:-1], strict=False)
        return sum(len(line) + 1 for line, _ in takewhile(lambda pair: pair[0] == pair[1], lines))

    def where(self, text: str) -> str | None:
        """Where to find the whole output, if the model may not get all of `text`."""
        if not self._files.may_be_cut(text):
            return None
        if self._problem is None:
            return self._path and f"All of the output is in {self._path} until this session ends."
        if self._size:
            return f"Only the first {self._size:,} bytes of the output are in {self._path}: {self._problem}."
        return f"The whole output could not be kept: {self._problem}."

    def _keep(self, text: str) -> None:
        if not text:
            return
        read = self._already_read(text)
        self._read_early = self._read_early[read:] if read == len(text) else ""
        self._unread.write(text[read:])
        self._on_text(text[read:])
        if self._problem is None:
            try:
                self._save(text)
            except OSError as error:
                self._problem = error.strerror or str(error)

    def _save(self, text: str) -> None:
        if self._file is None:
            self._unsaved += text
            if not self._files.may_be_cut(self._unsaved):
                return
            text = self._unsaved
            self._unsaved = ""
            self._path, self._file = self._files.create()
        data = text.encode()
        while data and (room := min(FILE_LIMIT - self._size, self._files.room)):
            written = self._file.write(data[:room])
            self._size += written
            self._checksum = zlib.crc32(data[:written], self._checksum)
            self._files.room -= written
            data = data[written:]
        if data:
            self._problem = (
                f"the limit is {FILE_LIMIT // MIB} MiB a command and {SESSION_LIMIT // MIB} MiB a session"
            )
