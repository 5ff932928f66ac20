"""The stamp up to which no more events can appear.

A stamp is drawn just before its transaction commits, so a lower one can become visible after a higher one. Reading
may move past a stamp only once every transaction that could have drawn it has ended.
"""

from collections.abc import Set


class Watermark:
    def __init__(self) -> None:
        self.value = 0
        self._next_value = 0  # becomes the value once all of `_awaited` have ended
        self._awaited: Set[str] = frozenset()

    def observe(self, last_stamp: int, committing: Set[str]) -> None:
        """Take the last stamp drawn, and the transactions that were seen afterwards to have drawn one and not ended.

        Any snapshot that is taken after this call shows every committed event up to `value`.
        """
        if not committing:
            self.value = last_stamp
        elif committing & self._awaited or "prepared" in committing:  # one that we await may now be called "prepared"
            return
        else:
            self.value = max(self.value, self._next_value)
        self._next_value, self._awaited = last_stamp, committing
