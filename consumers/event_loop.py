"""One event loop for a consumer's async handlers, so that they can share clients and connection pools."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent import futures
from contextlib import closing
from contextvars import Context, copy_context
from typing import Any, TypeVar

from sqlalchemy.util import await_only, greenlet_spawn

Result = TypeVar("Result")
_Ending = tuple[Any, BaseException | None]  # a result, or an error


class EventLoop:
    """It starts a loop of its own at the first call, unless it is given one that is running."""

    def __init__(self, given: asyncio.AbstractEventLoop | None = None) -> None:
        self._lock = threading.Lock()
        self._loop, self.is_ours = given, given is None

    def is_current(self) -> bool:
        """Whether the caller is running on this loop."""
        return self._loop is not None and running_loop() is self._loop

    def call(self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        """Run synchronous SQLAlchemy code on the loop, under a greenlet, which lets it use an asynchronous driver.

        It gets a task of its own, with a copy of the caller's context. The caller is another thread, or a function that
        `call` is running.
        """
        if self.is_current():
            return _unpacked(*await_only(_in_task(copy_context(), function, arguments)))  # type: ignore[no-any-return]
        return self._from_thread(greenlet_spawn(function, *arguments))

    def wait_for(self, awaitable: Awaitable[object], timeout: float) -> None:
        """Cancel it after the timeout, and return or raise only once it has really ended.

        The caller is another thread, or a function that `call` is running.
        """
        limited = _limited(awaitable, timeout)
        await_only(limited) if self.is_current() else self._from_thread(limited)

    def close(self) -> None:
        if self._loop and self.is_ours:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _from_thread(self, awaitable: Awaitable[Result]) -> Result:
        """A loop that shuts down cancels every task. One that had not begun is made again: it may have to clean up."""
        while True:
            try:
                ending = asyncio.run_coroutine_threadsafe(_outcome(awaitable), self._started()).result()
            except futures.CancelledError:  # once it has begun, `_outcome` catches a cancellation
                continue
            return _unpacked(*ending)  # type: ignore[no-any-return]

    def _started(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_serve, args=(self._loop,), name="outbox-asyncio", daemon=True).start()
            return self._loop


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):  # on exit, it cancels what is left and closes the loop
        loop.run_forever()


async def _in_task(context: Context, function: Callable[..., object], arguments: tuple[Any, ...]) -> _Ending:
    with closing(greenlet_spawn(function, *arguments)) as work:  # the task may be cancelled before it begins
        return await asyncio.create_task(_outcome(work), context=context)


async def _limited(awaitable: Awaitable[object], timeout: float) -> None:
    deadline, limit = time.monotonic() + timeout, asyncio.timeout(timeout)
    try:
        async with limit:
            await awaitable
    finally:
        # uvloop's timers can fire early. A call that was cancelled must be late by the watchdog's clock too, or it
        # could catch the cancellation and commit half of its work.
        while limit.expired() and (left := deadline - time.monotonic()) > 0:
            await asyncio.sleep(left)


async def _outcome(awaitable: Awaitable[object]) -> _Ending:
    try:
        return await awaitable, None
    except BaseException as error:  # SystemExit would end the loop itself
        return None, error


def _unpacked(result: Result, error: BaseException | None) -> Result:
    if error is not None:
        raise error
    return result
