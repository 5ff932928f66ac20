"""The consumer under trial, with async handlers on asyncpg. It is in one group with the other forms."""

import asyncio
import json
import os

from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from outbox.consumers import Consumer, Event
from tests.chaos.app import OPTIONS, Work, call, fail_as_asked, write_effects

engine = create_async_engine(make_url(os.environ["OUTBOX_DATABASE_URL"]).set(drivername="postgresql+asyncpg"))
consumer = Consumer(os.environ["CHAOS_GROUP"], session_factory=async_sessionmaker(engine))


async def single(event: Event[Work], session):
    await bulk([event], session)


async def bulk(events: list[Event[Work]], session):
    await session.run_sync(write_effects, events)
    await asyncio.to_thread(fail_as_asked, events)


for event_type in json.loads(os.environ["CHAOS_TYPES"]):
    consumer.handler("single", type=event_type, **OPTIONS)(single)
    consumer.batch("bulk", type=event_type, **OPTIONS)(bulk)
    consumer.external("calls", type=event_type, concurrency=8, **OPTIONS)(call)
