"""The outbox that a team writes for itself. `python -m benchmarks.textbook` runs its relay until nothing is left.

With `--forever` it keeps polling.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from uuid import UUID, uuid4

from confluent_kafka import KafkaError, Producer
from sqlalchemy import URL, BigInteger, Engine, Index, create_engine, func, make_url, select, text, update
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from outbox.settings import Settings

BATCH, POLL_SECONDS = 500, 0.1


class Base(DeclarativeBase):
    pass


class OutboxRow(Base):
    __tablename__ = "textbook_outbox"
    __table_args__ = (Index("unsent", "id", postgresql_where=text("sent_at IS NULL")),)
    id: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    event_id: Mapped[UUID]
    topic: Mapped[str]
    key: Mapped[bytes]
    payload: Mapped[bytes]
    sent_at: Mapped[datetime | None]


class Processed(Base):
    __tablename__ = "textbook_processed"
    event_id: Mapped[str] = mapped_column(primary_key=True)


class Effect(Base):
    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(BigInteger, primary_key=True)
    number: Mapped[int]


def address(url: str | None = None) -> URL:
    return make_url(url or os.environ["OUTBOX_DATABASE_URL"]).set(drivername="postgresql+psycopg")


def engine(url: str | None = None) -> Engine:
    return create_engine(address(url), pool_size=32)


def async_sessions(driver: str = "asyncpg") -> async_sessionmaker[AsyncSession]:
    url = address().set(drivername=f"postgresql+{driver}")
    return async_sessionmaker(create_async_engine(url, pool_size=32), expire_on_commit=False)


def create_tables(settings: Settings) -> None:
    with connected(settings) as bind:
        Base.metadata.create_all(bind)


@contextmanager
def connected(settings: Settings) -> Iterator[Engine]:
    bind = engine(settings.database_url)
    try:
        yield bind
    finally:
        bind.dispose()


def row(topic: str, data: object, key: str) -> OutboxRow:
    return OutboxRow(event_id=uuid4(), topic=topic, key=key.encode(), payload=json.dumps(data).encode())


def relay(*, forever: bool) -> None:
    errors: list[KafkaError] = []
    producer = Producer(
        {
            "bootstrap.servers": os.environ["OUTBOX_BOOTSTRAP_SERVERS"],
            "enable.idempotence": True,
            "partitioner": "murmur2_random",
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: errors.append(error),
        }
    )
    unsent = select(OutboxRow).where(OutboxRow.sent_at.is_(None)).order_by(OutboxRow.id).limit(BATCH)
    with Session(engine()) as session:
        while (rows := session.scalars(unsent.with_for_update(skip_locked=True)).all()) or forever:
            for row in rows:
                producer.produce(row.topic, row.payload, row.key, headers={"ce_id": str(row.event_id)})
            if producer.flush(60) or errors:
                raise SystemExit(f"Kafka did not take the batch: {errors[:1]}")
            if rows:
                mark = update(OutboxRow).where(OutboxRow.id == func.any([row.id for row in rows]))
                session.execute(mark.values(sent_at=func.now()), execution_options={"synchronize_session": False})
            session.expunge_all()
            session.commit()
            if forever and len(rows) < BATCH:
                time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    relay(forever="--forever" in sys.argv)
