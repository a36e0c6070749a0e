"""The worker's end of its connection to the host."""

import decimal
import json
import os
import socket
import sys
from time import monotonic
from typing import TYPE_CHECKING, Any

from . import wire

assert sys.platform == "linux" or not TYPE_CHECKING

# A quick tool answers sooner than a sleeping process wakes.
_SPIN_SECONDS = 200e-6
_FIRST_READ = 2**14

_decode = json.JSONDecoder().raw_decode


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)

    def send(self, kind: bytes, payload: bytes) -> None:
        frame = wire.HEADER.pack(kind, len(payload)) + payload
        while frame:
            frame = frame[os.write(self._descriptor, frame) :]

    def receive_json(self) -> Any:
        text = self.receive().decode()
        try:
            return _decode(text)[0]
        except ValueError:  # `int` refuses over 4,300 digits
            return json.loads(text, parse_int=lambda digits: int(decimal.Decimal(digits)))

    def receive(self) -> bytes:
        """Wait for the host's one outstanding frame. Exit if the host has gone."""
        data = self._first_bytes()
        if len(data) < wire.HEADER.size:
            data += self._exactly(wire.HEADER.size - len(data))
        _, size = wire.HEADER.unpack_from(data)
        payload = data[wire.HEADER.size :]
        try:
            return payload if len(payload) == size else payload + self._exactly(size - len(payload))
        except MemoryError:
            os._exit(wire.OUT_OF_MEMORY)  # the rest of the frame can never be read

    def _first_bytes(self) -> bytes:
        give_up = monotonic() + _SPIN_SECONDS
        while monotonic() < give_up:
            try:
                return self._socket.recv(_FIRST_READ, socket.MSG_DONTWAIT)
            except BlockingIOError:
                os.sched_yield()
        return self._socket.recv(_FIRST_READ)

    def _exactly(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more = self._socket.recv(size - len(data), socket.MSG_WAITALL)
            if not more:
                os._exit(0)
            data += more
        return data
