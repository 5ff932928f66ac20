"""An ORM row is recorded whole, whatever its session has loaded, and is read back with its types."""

import json
from contextlib import closing
from datetime import date
from decimal import Decimal

import pytest
import sqlmodel
from pydantic import BaseModel
from sqlalchemy import ForeignKey, select, text
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    MappedAsDataclass,
    Session,
    defer,
    mapped_column,
    relationship,
    validates,
)

import outbox
from outbox import InvalidEventError, payload
from tests.outbox.recording.writers import Writer

pytestmark = pytest.mark.sqlalchemy

DAY = date(2030, 1, 2)


class Invoice(sqlmodel.SQLModel, table=True):
    __tablename__ = "invoices"
    id: int | None = sqlmodel.Field(default=None, primary_key=True)
    total: Decimal = Decimal(0)
    due: date


class Sent(BaseModel):
    invoices: list[Invoice]


class Base(MappedAsDataclass, DeclarativeBase):
    pass


class Bill(Base):
    __tablename__ = "invoices"
    id: Mapped[int] = mapped_column(primary_key=True, init=False)
    total: Mapped[Decimal]
    due: Mapped[date]


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(ForeignKey("baskets.id"), primary_key=True)
    cents: Mapped[int]

    @validates("cents")
    def from_euros(self, _, euros):
        return euros * 100


class Basket(Base):
    __tablename__ = "baskets"
    id: Mapped[int] = mapped_column(primary_key=True, init=False)
    items: Mapped[list[Item]] = relationship()


each_kind_of_row = pytest.mark.parametrize("row_class", [Invoice, Bill])


@pytest.fixture(autouse=True)
def invoices(sql):
    sql("CREATE TABLE IF NOT EXISTS invoices (id serial PRIMARY KEY, total numeric, due date); DELETE FROM invoices")
    sql("INSERT INTO invoices VALUES (7, 1.50, %s)", DAY)


@each_kind_of_row
@pytest.mark.parametrize("state", ["expired", "partly expired", "deferred"])
def test_attributes_that_are_not_loaded_are_recorded_too(engine, queued, row_class, state):
    with Session(engine) as session, session.begin():
        row = session.get(row_class, 7, options=[defer(row_class.total)] * (state == "deferred"))
        if state != "deferred":
            session.expire(row, None if state == "expired" else ["total"])
        outbox.record(session, "invoices", row)
    [stored] = queued("payload")
    assert json.loads(stored) == {"id": 7, "total": "1.50", "due": "2030-01-02"}
    read = payload.reader(row_class | None)(stored)
    assert (type(read), read.id, read.total, read.due) == (row_class, 7, Decimal("1.50"), DAY)


def test_a_row_inside_other_data_is_loaded_and_read_with_its_types(engine):
    with Session(engine) as session:
        sent = Sent(invoices=[session.get(Invoice, 7)])
        session.expire_all()
        [read] = payload.reader(dict[str, Sent])(payload.encode({"a": sent})[0])["a"].invoices
    assert (read.total, read.due) == (Decimal("1.50"), DAY)


@each_kind_of_row
@pytest.mark.parametrize("state", ["detached", "raiseload", "deleted"])
def test_an_attribute_that_cannot_be_loaded_is_refused_by_name(engine, sql, row_class, state):
    with Session(engine) as session:
        row = session.get(row_class, 7, options=[defer(row_class.total, raiseload=True)] * (state == "raiseload"))
        if state != "raiseload":
            session.expire(row, ["total"])
            session.expunge(row) if state == "detached" else sql("DELETE FROM invoices")
        with pytest.raises(InvalidEventError, match=rf"{row_class.__name__}\.total is expired or deferred"):
            outbox.record(session, "invoices", row)


@each_kind_of_row
@pytest.mark.parametrize("kind", ["AsyncSession-asyncpg"])
def test_an_async_session_is_told_to_refresh_the_row_and_can_go_on(kind, settings, queued, row_class):
    with closing(Writer(kind, settings.database_url)) as writer:
        row = writer.finish(writer.target.get(row_class, 7))
        writer.target.expire(row, ["total"])
        with pytest.raises(InvalidEventError, match=r"session\.refresh\(row, \['total'\]\)"):
            writer.record("invoices", row)
        writer.finish(writer.target.run_sync(outbox.record, "invoices", row))  # where it can be loaded
        writer.commit()
    assert [json.loads(stored)["total"] for stored in queued("payload")] == ["1.50"]


def test_a_mapped_dataclass_is_read_with_its_children_and_without_a_second_validation():
    read = payload.reader(Basket)(payload.encode(Basket(items=[Item(id=1, cents=2)]))[0])
    assert (read.id, [(item.id, item.cents) for item in read.items]) == (None, [(1, 200)])


def test_a_result_row_is_recorded_as_a_mapping(engine, queued):
    with engine.begin() as connection:
        for query in (select(Bill.id, Bill.total), text("SELECT id, total FROM invoices")):
            outbox.record(connection, "invoices", connection.execute(query).mappings().one())
    assert queued("payload") == [b'{"id":7,"total":"1.50"}'] * 2
