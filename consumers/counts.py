"""What a consumer has done in this process."""

from dataclasses import dataclass


@dataclass
class Counts:
    processed: int = 0
    duplicates: int = 0  # redeliveries that reached no handler
    cancelled: int = 0
    unmatched: int = 0  # events of a type that has no handler
    failures: int = 0  # attempts used
    dead: int = 0
