"""The life cycle that every kind of throwaway server shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from outbox.errors import OutboxError

START_SECONDS = 120


class Service(ABC):
    """A server that starts on entering a `with` block, and is removed with its data on leaving it."""

    def __init__(self) -> None:
        self._resources = ExitStack()

    @abstractmethod
    def start(self) -> None:
        """Return once the server is ready. After `stop()`, it comes back on the same ports and data."""

    @abstractmethod
    def stop(self, kill: bool = False) -> None:
        """Shut down cleanly, or with `kill` as in a crash. The ports and data are kept."""

    @abstractmethod
    def check(self) -> None:
        """Raise an `OutboxError` with the end of the server's log unless it is running."""

    def close(self) -> None:
        """End the server, delete its data and release its ports."""
        self._resources.close()

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.start()
            on_failure.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def wait_until_ready(
    probe: Callable[[], object],
    not_yet: type[Exception],
    *,
    check: Callable[[], None],
    failure: Callable[[str], OutboxError],
) -> None:
    """Repeat `probe` while it raises `not_yet`, giving up as soon as `check` finds the server dead."""
    retrying = Retrying(
        retry=retry_if_exception_type(not_yet),
        before=lambda _: check(),
        wait=wait_fixed(0.05),
        stop=stop_after_delay(START_SECONDS),
        reraise=True,
    )
    try:
        retrying(probe)
    except not_yet as error:
        raise failure(f"was not ready after {START_SECONDS} s ({error})") from error
