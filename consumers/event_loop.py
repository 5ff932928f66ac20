"""One event loop for a consumer's async handlers, so that they can share clients and connection pools."""

import asyncio
import threading
from collections.abc import Awaitable


class EventLoop:
    """It starts a loop of its own at the first call, unless it is given one that is running."""

    def __init__(self, given: asyncio.AbstractEventLoop | None = None) -> None:
        self._lock = threading.Lock()
        self._loop, self._is_ours = given, given is None

    def wait_for(self, awaitable: Awaitable[object], timeout: float) -> None:
        """Cancel it after the timeout, and return or raise only once it has really ended."""
        error = asyncio.run_coroutine_threadsafe(_outcome(awaitable, timeout), self._started()).result()
        if error is not None:
            raise error

    def close(self) -> None:
        if self._loop and self._is_ours:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _started(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_serve, args=(self._loop,), name="outbox-asyncio", daemon=True).start()
            return self._loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # on exit, it cancels what is left and closes the loop
        loop.run_forever()


async def _outcome(awaitable: Awaitable[object], timeout: float) -> BaseException | None:
    try:
        async with asyncio.timeout(timeout):
            await awaitable
    except BaseException as error:  # SystemExit would end the loop itself
        return error
    return None
