"""A consumer for tests that need a real process. An event's data says what its handler does."""

import ctypes
import os
import resource
import time
from pathlib import Path

from outbox.consumers import Consumer, RetryPolicy
from tests.consumers.rig import write

consumer = Consumer(os.environ["NAME"], stuck_after=0.5)
options = {"timeout": float(os.environ.get("TIMEOUT", 60)), "retry": RetryPolicy(attempts=2, initial=0.01)}


def batch(events, session):
    for event in events:
        write(session, event.data)
        print(f"Handling {event.data}", flush=True)
        if event.data.startswith("segfault"):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            time.sleep(0.1)  # so that neighbours are running
            ctypes.string_at(0)
        if event.data.startswith("neighbour"):
            time.sleep(0.2 / len(events))
        for _ in range(6000):
            if not event.data.startswith("wait") or Path(os.environ.get("GATE", "absent")).exists():
                break
            time.sleep(0.02)


if os.environ.get("KIND") == "batch":
    consumer.batch(os.environ["TOPIC"], **options)(batch)
else:
    consumer.handler(os.environ["TOPIC"], **options)(lambda event, session: batch([event], session))
