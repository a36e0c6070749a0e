"""What a call has written so far, in constant memory."""

from .clipping import omission

_KEEP = 1024 * 1024


class OutputBuffer:
    """Keeps the first and last `keep // 2` bytes of what is written, and counts the rest."""

    def __init__(self, keep: int = _KEEP) -> None:
        self._half = keep // 2
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0
        """Bytes written in all."""

    def write(self, text: str) -> None:
        data = text.encode(errors="replace")
        self.size += len(data)
        if room := self._half - len(self._head):
            self._head += data[:room]
            data = data[room:]
        self._tail += data[-self._half :]
        del self._tail[: -self._half]

    def getvalue(self) -> str:
        if self.size == len(self._head) + len(self._tail):
            return (self._head + self._tail).decode()
        head, tail = self._head.decode(errors="ignore"), self._tail.decode(errors="ignore")
        return head + omission(self.size - len(head.encode()) - len(tail.encode())) + tail
