"""The stamp up to which no more events can appear.

A stamp is drawn just before its transaction commits, so a lower one can become visible after a higher one. Reading
may move past a stamp only once every transaction that could have drawn it has ended.
"""

from collections.abc import Set


class Watermark:
    def __init__(self) -> None:
        self.settled = 0
        self._candidate = 0
        self._awaited: Set[str] = frozenset()

    def observe(self, last_stamp: int, committing: Set[str]) -> None:
        """Take a sample. `settled` then holds for every snapshot taken after it."""
        if not committing:
            self.settled = last_stamp
        elif committing & self._awaited or "prepared" in committing:  # PREPARE can rename a transaction
            return
        else:
            self.settled = max(self.settled, self._candidate)
        self._candidate, self._awaited = last_stamp, committing
