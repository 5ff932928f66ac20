from datetime import datetime
from decimal import Decimal
from uuid import UUID

from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import DateTime, ForeignKey, Identity, Numeric, func
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, registry, relationship


class Base(DeclarativeBase):
    registry = registry(type_annotation_map={datetime: DateTime(timezone=True), Decimal: Numeric(14, 2)})


db = SQLAlchemy(model_class=Base)


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[UUID] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(Identity(), unique=True)
    email: Mapped[str]
    item: Mapped[str]
    amount: Mapped[Decimal]
    invoice: Mapped["Invoice | None"] = relationship()


class Invoice(Base):
    __tablename__ = "invoices"

    id: Mapped[int] = mapped_column(primary_key=True)
    # Not unique, to show that the consumer alone keeps it to one invoice for each order.
    order_id: Mapped[UUID] = mapped_column(ForeignKey("orders.id"), index=True)
    amount: Mapped[Decimal]
    issued_at: Mapped[datetime] = mapped_column(server_default=func.now())
    settlement_id: Mapped[int | None] = mapped_column(ForeignKey("settlements.id"), index=True)


class Settlement(Base):
    __tablename__ = "settlements"

    id: Mapped[int] = mapped_column(primary_key=True)
    cutoff: Mapped[datetime]
    amount: Mapped[Decimal] = mapped_column(default=0)


class Report(Base):
    __tablename__ = "reports"

    id: Mapped[UUID] = mapped_column(primary_key=True)
    title: Mapped[str]
    email: Mapped[str]
    requested_at: Mapped[datetime] = mapped_column(server_default=func.now())
    last_order: Mapped[int]  # later orders are left out, so that the report ends
    total: Mapped[int]
    done: Mapped[int] = mapped_column(default=0)
    state: Mapped[str] = mapped_column(default="building")  # then "ready" or "cancelled"
    event_id: Mapped[UUID]  # of the current chunk


class ReportPage(Base):
    __tablename__ = "report_pages"

    id: Mapped[int] = mapped_column(primary_key=True)
    report_id: Mapped[UUID] = mapped_column(ForeignKey("reports.id"), index=True)
    csv: Mapped[str]
