"""Orders come in over HTTP, and a consumer in the same process invoices each one once."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated
from uuid import uuid4

import structlog
from fastapi import Body, Depends, FastAPI, Header
from sqlalchemy import make_url, select
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from structlog.contextvars import bind_contextvars, bound_contextvars, get_contextvars

import outbox
from outbox.consumers import Consumer, Event

# The handlers' eight connections and the consumer's own three come from this pool too.
engine = create_async_engine(
    make_url(os.environ["OUTBOX_DATABASE_URL"]).set(drivername="postgresql+asyncpg"), pool_size=20
)
sessions = async_sessionmaker(engine, expire_on_commit=False)
tenant: ContextVar[str] = ContextVar("tenant")
log = structlog.get_logger()


class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(default=lambda: tenant.get())
    total: Mapped[Decimal]


class Order(Base):
    __tablename__ = "orders"


class Invoice(Base):
    __tablename__ = "invoices"
    order_id: Mapped[int]


@outbox.event("billing.orders", type="order.placed", key="order_id")
@dataclass
class OrderPlaced:
    order_id: int
    total: Decimal


def context_as_headers() -> dict[str, str]:
    return {"tenant": tenant.get(), "correlation-id": get_contextvars()["correlation_id"]}


@contextmanager
def context_from_headers(event: Event) -> Iterator[None]:
    tenant.set(event.headers["tenant"])
    with bound_contextvars(correlation_id=event.headers["correlation-id"]):
        yield


outbox.configure(headers=context_as_headers)
billing = Consumer("billing", session_factory=sessions, middleware=[context_from_headers])


@billing.handler(OrderPlaced)
async def invoice(event: Event[OrderPlaced], session: AsyncSession) -> None:
    session.add(Invoice(order_id=event.data.order_id, total=event.data.total))
    log.info("invoicing", order_id=event.data.order_id)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)  # a real application has migrations for this
    consuming = asyncio.create_task(billing.arun())
    yield
    consuming.cancel()
    await asyncio.wait([consuming])
    await engine.dispose()


async def enter_request(x_tenant: Annotated[str, Header()]) -> None:
    """A real application takes the tenant from whoever has signed in, and not from a header."""
    tenant.set(x_tenant)
    bind_contextvars(correlation_id=uuid4().hex)


app = FastAPI(lifespan=lifespan, dependencies=[Depends(enter_request)])


@app.post("/orders", status_code=201)
async def place_order(total: Annotated[Decimal, Body(embed=True, gt=0)]) -> dict[str, int]:
    async with sessions.begin() as session:
        session.add(order := Order(total=total))
        await session.flush()
        await outbox.arecord(session, OrderPlaced(order.id, total))
    log.info("placed", order_id=order.id)
    return {"id": order.id}


@app.get("/invoices")
async def list_invoices() -> list[dict[str, int | Decimal]]:
    async with sessions() as session:
        found = await session.scalars(select(Invoice).where(Invoice.tenant == tenant.get()).order_by(Invoice.id))
        return [{"order_id": each.order_id, "total": each.total} for each in found]
