"""A CSV of every order, built as a chain of events.

Each chunk commits its pages together with the event for the next chunk, so a crash or a retry repeats one chunk at
most, and no transaction is long.
"""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from uuid import UUID

from sqlalchemy import func, select
from sqlalchemy.orm import Session

import outbox
from outbox.consumers import Event, RetryLater, RetryPolicy, dead_letters
from shop.mail import Mail, send_on_commit
from shop.models import Order, Report, ReportPage
from shop.worker import consumer

ORDERS_PER_PAGE = 1_000
PAGES_PER_CHUNK = 5
STATE_OF_CHUNK = {"retrying": "retrying", "dead": "failed", "discarded": "cancelled", "cancelled": "cancelled"}


@dataclass
class Chunk:
    report_id: UUID
    after: int = 0  # the last order that earlier chunks covered


@dataclass
class Progress:
    state: str  # the report's own, or "retrying" or "failed"
    done: int
    total: int


def start(session: Session, report: Report) -> Report:
    """Add the report and return it, or return the earlier one that has its id, as orders.place does."""
    if earlier := session.get(Report, report.id):
        return earlier
    report.event_id = outbox.record(session, "shop.reports", Chunk(report.id), key=report.id, dedup_key=report.id)
    if earlier := session.get(Report, report.id):
        return earlier
    extent = select(func.count(), func.coalesce(func.max(Order.number), 0))
    report.total, report.last_order = session.execute(extent).one()
    session.add(report)
    return report


@consumer.handler("shop.reports", concurrency=2, retry=RetryPolicy(attempts=3, initial=0.5))
def build_chunk(event: Event[Chunk], session: Session) -> None:
    report = session.get_one(Report, event.data.report_id)
    after, done = event.data.after, report.done
    for _ in range(PAGES_PER_CHUNK):
        if event.cancel_requested():
            raise RetryLater(0)  # rolls this chunk back, and the event then ends as cancelled
        if not (orders := _next_orders(session, report, after)):
            break
        session.add(ReportPage(report_id=report.id, csv=_as_csv(orders)))
        after, done = orders[-1].number, done + len(orders)
        event.progress(done, report.total, f"Up to order {after}")

    _lock(session, report)
    if report.state == "cancelled":
        raise RetryLater(0)
    report.done = done
    if orders:
        report.event_id = outbox.record(session, "shop.reports", Chunk(report.id, after), key=report.id)
    else:
        report.state = "ready"
        send_on_commit(session, Mail(report.email, "Your report is ready", f"{report.title}\nOrders: {done:,}"))


def progress(session: Session, report: Report) -> Progress:
    """The row knows what has committed, and the outbox knows how the current chunk is doing."""
    if report.state != "building":
        return Progress(report.state, report.done, report.total)
    try:
        chunk = outbox.status(session, report.event_id)
    except outbox.UnknownEventError:  # it was discarded, and has since been pruned
        return Progress("cancelled", report.done, report.total)
    run = chunk.consumers.get(consumer.name)
    state = STATE_OF_CHUNK.get(run.outcome if run else chunk.state, "building")
    done = int(run.progress.done) if state == "building" and run and run.progress else report.done
    return Progress(state, done, report.total)


def cancel(session: Session, report: Report) -> None:
    """Stop a report that is not ready. The caller commits."""
    _lock(session, report)
    if report.state == "building":
        report.state = "cancelled"
        outbox.cancel(session, report.event_id)


def retry(report: Report) -> None:
    """Resume at the chunk that failed. This commits by itself, and does nothing unless that chunk is a dead letter."""
    dead_letters.replay(ids=[report.event_id])


def download(session: Session, report_id: UUID) -> Iterator[str]:
    yield "order,email,item,amount\r\n"
    pages = select(ReportPage.csv).filter_by(report_id=report_id).order_by(ReportPage.id)
    yield from session.scalars(pages.execution_options(yield_per=10))


def _lock(session: Session, report: Report) -> None:
    """Cancelling and the end of a chunk take turns, so a cancel cannot miss a chunk that is just being recorded."""
    # FOR NO KEY UPDATE, because the running chunk's pages hold a foreign key's lock on this row.
    session.refresh(report, with_for_update={"key_share": True})


def _next_orders(session: Session, report: Report, after: int) -> Sequence[Order]:
    remaining = select(Order).where(Order.number > after, Order.number <= report.last_order)
    return session.scalars(remaining.order_by(Order.number).limit(ORDERS_PER_PAGE)).all()


def _as_csv(orders: Sequence[Order]) -> str:
    page = io.StringIO()
    csv.writer(page).writerows((each.number, _inert(each.email), _inert(each.item), each.amount) for each in orders)
    return page.getvalue()


def _inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
