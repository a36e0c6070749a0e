"""Loopback servers for blocking clients."""

import socket
import threading
from contextlib import contextmanager, suppress


@contextmanager
def serving(handle):
    """Runs `handle(connection)` in a thread for each client, and gives the port."""

    def serve(connection):
        with suppress(OSError), connection:
            handle(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        acceptor = threading.Thread(target=accept, daemon=True)
        acceptor.start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join()


def silent(connection):
    while connection.recv(65536):
        pass


def half_a_reply(connection):
    connection.recv(65536)
    connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nhalf")
    silent(connection)
