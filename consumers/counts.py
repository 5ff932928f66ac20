"""What a consumer has done in this process."""

from dataclasses import dataclass

from outbox.consumers.scheduling.jobs import Outcome


@dataclass
class Counts:
    processed: int = 0
    duplicates: int = 0  # redeliveries that reached no handler
    cancelled: int = 0
    unmatched: int = 0  # events of a type that has no handler
    failures: int = 0  # attempts used
    dead: int = 0

    def add(self, outcome: Outcome) -> None:
        self.processed += outcome.verdicts.count("run")
        self.duplicates += outcome.verdicts.count("done") + outcome.verdicts.count("parked")
        self.cancelled += outcome.verdicts.count("cancelled")
        self.failures += outcome.attempts_used
        self.dead += outcome.dead_letters
