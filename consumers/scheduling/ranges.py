"""The offsets that a consumer has been told to skip, or to run again. No I/O and no locks."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

Ranges = tuple[range, ...]  # in order. None is empty, and no two touch


class Rerun(NamedTuple):
    """Each event at these offsets that was processed before `asked_at` runs once more."""

    offsets: range
    asked_at: datetime

    def from_on(self, offset: int) -> "Rerun":
        return self._replace(offsets=self.offsets[max(0, offset - self.offsets.start) :])


def joined(ranges: Iterable[range]) -> Ranges:
    result: list[range] = []
    for it in sorted(filter(None, ranges), key=lambda it: it.start):
        if result and it.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, it.stop))
        else:
            result.append(it)
    return tuple(result)


def below(ranges: Ranges, offset: int) -> Ranges:
    return joined(range(it.start, min(it.stop, offset)) for it in ranges)


def from_on(ranges: Ranges, offset: int) -> Ranges:
    return joined(range(max(it.start, offset), it.stop) for it in ranges)


def first_outside(ranges: Ranges, offset: int) -> int:
    """The first offset from this one on that is in none of them."""
    return next((it.stop for it in ranges if offset in it), offset)
