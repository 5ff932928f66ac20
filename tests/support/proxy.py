"""A TCP proxy on loopback whose network can be cut, stalled or slowed."""

import queue
import socket
import threading
import time
from contextlib import suppress

HOST = "127.0.0.1"


class Proxy:
    """With a `round_trip`, in seconds, data waits half of it each way. It can be changed at any time, to 0 too."""

    def __init__(self, target_port=None, round_trip=None, *, port=0):
        self.target_port, self.round_trip = target_port, round_trip
        self._listener = socket.create_server((HOST, port))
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
            for data in self._read(source) if self.round_trip is None else self._delayed(source):
                self._flowing.wait()
                sink.sendall(data)
        for each in (source, sink):
            self._sockets.discard(each)
            _close(each)

    def _read(self, source):
        with suppress(OSError):
            while not self._refusing and (data := source.recv(1 << 18)):
                yield data

    def _delayed(self, source):
        """Reads on while earlier data waits, so that the delay does not limit the bandwidth."""
        wire = queue.SimpleQueue()

        def receive():
            for data in self._read(source):
                wire.put((time.monotonic() + self.round_trip / 2, data))
            wire.put(None)

        threading.Thread(target=receive, daemon=True).start()
        for due, data in iter(wire.get, None):
            time.sleep(max(0, due - time.monotonic()))
            yield data


def _close(link):
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
    link.close()
