"""The worker's end of its connection to the host, and a stand-in for it."""

import json
import os
import socket
import sys
import threading
from typing import Any

from . import wire
from .values import decode

assert sys.platform == "linux"


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
        # Held from a frame to its answer. A package's thread may import a module at any moment.
        self._lock = threading.RLock()
        self._turns: list[Any] = []  # the next comes last

    def send(self, kind: bytes, payload: bytes) -> None:
        frame = wire.HEADER.pack(kind, len(payload)) + payload
        self._lock.acquire()
        while frame:
            frame = frame[os.write(self._descriptor, frame) :]
        if kind in (wire.PICTURE, wire.CLOCK):  # which get no answer
            self._lock.release()

    def receive_folder(self) -> int:
        _, descriptors, _, _ = socket.recv_fds(self._socket, len(wire.ENTER), 1)
        if not descriptors:
            os._exit(0)
        return descriptors[0]

    def next_turn(self) -> Any:
        """The answer to the last step. In a replay, it may have come with an earlier one."""
        if self._turns:
            self._lock.release()
        else:
            self._turns = decode(self.receive())[::-1]
        return self._turns.pop()

    def receive(self) -> bytes:
        """Wait for the host's one outstanding frame. Exit if the host has gone."""
        _, size = wire.HEADER.unpack(self._exactly(wire.HEADER.size))
        try:
            return self._exactly(size)
        except MemoryError:
            os._exit(wire.OUT_OF_MEMORY)  # the rest of the frame can never be read
        finally:
            self._lock.release()

    def _exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            if not more:
                os._exit(0)
            data += more
        return data


class PretendHost(Channel):
    """Sends one program and answers its calls, for rehearsing before any real one."""

    def __init__(self, program: str) -> None:
        self._turns = []
        self._news: list[Any] = [program, ["echo"], ["search_tools"], {"echo": ["value"]}, ""]

    def send(self, kind: bytes, payload: bytes) -> None:
        if kind == wire.STEP:
            self._news = [[id, None, 1] for id, *_ in json.loads(payload)[0]]

    def receive(self) -> bytes:
        return json.dumps([[0.0, 0.0, False, self._news, []]]).encode()
