"""FastStream with a hand-written inbox. `python -m benchmarks.faststream_inbox NAME TOPIC COUNT` prints its seconds.

It is given every advantage that keeps one effect for each event: eight workers, which keep no order; asyncpg; no log
line for each message; one statement for the inbox; and offsets that the client commits on its timer, even ahead of the
effects.
"""

import asyncio
import os
import sys

from faststream import Header
from faststream.confluent import KafkaBroker
from sqlalchemy.dialects.postgresql import insert

from benchmarks import textbook
from benchmarks.stopwatch import Payload, Stopwatch
from benchmarks.textbook import Effect, Processed

WORKERS = int(os.environ.get("FASTSTREAM_WORKERS", 8))
CLAIM = insert(Processed.__table__).on_conflict_do_nothing().returning(Processed.event_id)


async def main(topic: str, count: int) -> None:
    broker, sessions = KafkaBroker(os.environ["OUTBOX_BOOTSTRAP_SERVERS"], logger=None), textbook.async_sessions()
    all_began, all_ended = asyncio.Event(), asyncio.Semaphore(0)
    stopwatch = Stopwatch(count, all_began.set)

    @broker.subscriber(topic, group_id=textbook.address().database, auto_offset_reset="earliest", max_workers=WORKERS)
    async def handle(body: Payload, ce_id: str = Header()) -> None:
        stopwatch.saw(1)
        async with sessions() as session:
            if await session.scalar(CLAIM, {"event_id": ce_id}):
                session.add(Effect(number=body.number))
            await session.commit()
        all_ended.release()

    await broker.start()
    await all_began.wait()
    for _ in range(count):
        await all_ended.acquire()
    await broker.stop()
    print(stopwatch.seconds)


asyncio.run(main(sys.argv[2], int(sys.argv[3])))
