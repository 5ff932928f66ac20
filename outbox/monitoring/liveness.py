"""Whether a service's threads are still going round their loops."""

import threading
import time

# A failed liveness probe restarts the process. This is longer than any of a service's own timeouts, so a thread that is
# silent for longer will not recover by itself.
STALLED_AFTER = 150.0


class Liveness:
    def __init__(self, stalled_after: float = STALLED_AFTER) -> None:
        self._stalled_after = stalled_after
        self._beats: dict[threading.Thread, float] = {}

    def beat(self) -> None:
        """The calling thread is going round its loop, even if only to try again in an outage, and will call again."""
        self._beats[threading.current_thread()] = time.monotonic()

    def rest(self) -> None:
        """The calling thread may now be silent for any time, until its next beat."""
        self._beats.pop(threading.current_thread(), None)

    def stalled(self) -> list[str]:
        now, stalled = time.monotonic(), []
        for thread, beat_at in self._beats.copy().items():
            if not thread.is_alive():
                self._beats.pop(thread, None)
            elif now - beat_at > self._stalled_after:
                stalled.append(f"thread {thread.name} has not moved for {now - beat_at:.0f} s")
        return stalled
