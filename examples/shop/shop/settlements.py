"""The nightly settlement. Its schedule is in outbox.toml."""

from decimal import Decimal

from sqlalchemy import update
from sqlalchemy.orm import Session

from outbox.consumers import Event, PermanentError
from shop.models import Invoice, Settlement
from shop.worker import consumer


@consumer.handler("shop.settlements")
def settle(event: Event, session: Session) -> None:
    # The instant that the run is for, not the clock: a late or replayed run leaves newer invoices to the next.
    if event.scheduled_for is None:
        raise PermanentError("Only the schedule starts a settlement.")
    settlement = Settlement(cutoff=event.scheduled_for)
    session.add(settlement)
    session.flush()
    amounts = session.scalars(
        update(Invoice)
        .where(Invoice.settlement_id.is_(None), Invoice.issued_at < settlement.cutoff)
        .values(settlement_id=settlement.id)
        .returning(Invoice.amount)
    )
    settlement.amount = sum(amounts, Decimal())
