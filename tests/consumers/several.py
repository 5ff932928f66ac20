"""Consumers for one process: two async ones that share an engine, and a plain one."""

import asyncio
import os
import time

from sqlalchemy import text
from sqlalchemy.ext.asyncio import async_sessionmaker

from outbox.consumers import Consumer
from outbox.db import database
from outbox.settings import current
from tests.consumers.rig import write

NAME, TOPIC = os.environ["NAME"], os.environ["TOPIC"]
sessions = async_sessionmaker(database.async_engine(current()))
first, second = (Consumer(f"{NAME}-{number}", session_factory=sessions) for number in (1, 2))
plain = Consumer(f"{NAME}-plain", stuck_after=0.1)


@first.handler(TOPIC)
@second.handler(TOPIC)
async def note_the_loop(event, session):
    if event.data.startswith("hang"):
        await asyncio.sleep(2)  # so that it is still running when `plain` fails
    name = f"{event.data} on {id(asyncio.get_running_loop())}"
    await session.execute(text("INSERT INTO effects (name) VALUES (:name)"), {"name": name})


@plain.external(TOPIC, type="hang", timeout=0.5)
def hang(event):
    time.sleep(120)


@plain.handler(TOPIC, type="usual")
def note(event, session):
    write(session, f"plain {event.data}")
