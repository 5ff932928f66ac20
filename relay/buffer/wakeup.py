"""An event that a thread can wait for together with a socket."""

import selectors
import socket
import threading
import weakref
from contextlib import suppress


class Wakeup(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self._heard, self._signal = socket.socketpair()
        self._is_watched = False  # a thread is in `wait_or_read`
        for end in (self._heard, self._signal):
            end.setblocking(False)
            weakref.finalize(self, end.close)

    def set(self) -> None:
        super().set()
        if self._is_watched:
            with suppress(BlockingIOError):  # it has been signalled often enough
                self._signal.send(b"\0")

    def wait_or_read(self, descriptor: int, timeout: float) -> bool:
        """Wait until this is set, or the descriptor has something to read. False on a timeout. For one thread only."""
        with suppress(BlockingIOError):
            self._heard.recv(4096)  # the signals of an earlier wait
        with selectors.DefaultSelector() as selector:
            selector.register(self._heard, selectors.EVENT_READ)
            selector.register(descriptor, selectors.EVENT_READ)
            self._is_watched = True
            is_woken = self.is_set() or bool(selector.select(timeout))
            self._is_watched = False
        return is_woken
