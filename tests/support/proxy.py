"""A TCP proxy on loopback whose network can be cut."""

import socket
import threading
from contextlib import suppress

HOST = "127.0.0.1"


class Proxy:
    def __init__(self, target_port=None):
        self.target_port = target_port
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._flowing = threading.Event()
        self._flowing.set()
        self._refusing = False
        self._sockets = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()
        self._flowing.set()

    def cut(self):
        """Break every connection, and refuse new ones until `mend`."""
        self._refusing = True
        for each in self._sockets.copy():
            _close(each)

    def stall(self):
        """Keep connections open, and pass nothing until `mend`."""
        self._flowing.clear()

    def mend(self):
        self._refusing = False
        self._flowing.set()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        try:
            server = socket.create_connection((HOST, self.target_port))
        except OSError:
            client.close()
            return
        self._sockets.update((client, server))
        threading.Thread(target=self._pump, args=(server, client), daemon=True).start()
        self._pump(client, server)

    def _pump(self, source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self._refusing and (data := source.recv(1 << 18)):
                self._flowing.wait()
                sink.sendall(data)
        for each in (source, sink):
            self._sockets.discard(each)
            _close(each)


def _close(link):
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
    link.close()
