"""What the threads of one term have in common."""

import threading
from dataclasses import dataclass, field

from outbox.lifecycle import Crew
from outbox.relay.lease import Lease
from outbox.relay.link import Link
from outbox.relay.row import Row
from outbox.relay.window import Window
from outbox.settings import Settings


@dataclass
class Progress:
    """What a relay has done over all its terms."""

    sent: int = 0
    refused: int = 0
    connected: bool = False  # ever
    leading: bool = False
    unmarked: list[Row] = field(default_factory=list)  # in Kafka, but the term ended before they were marked


@dataclass
class Shared:
    settings: Settings
    lease: Lease
    progress: Progress
    crew: Crew = field(default_factory=Crew)
    links: list[Link] = field(default_factory=list)
    draining: threading.Event = field(default_factory=threading.Event)  # read no more; finish what is loaded

    window: Window = field(default_factory=Window)
    lock: threading.Lock = field(default_factory=threading.Lock)  # guards the window

    # Each thread clears its own event before it looks at the window.
    wake_reader: threading.Event = field(default_factory=threading.Event)
    wake_publisher: threading.Event = field(default_factory=threading.Event)
    wake_clock: threading.Event = field(default_factory=threading.Event)
    wake_marker: threading.Event = field(default_factory=threading.Event)

    def connect(self) -> Link:
        link = Link(self.settings)
        self.links.append(link)
        return link

    def wake_all(self) -> None:
        for event in (self.wake_reader, self.wake_publisher, self.wake_clock, self.wake_marker):
            event.set()
