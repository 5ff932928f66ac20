from collections.abc import Iterator, Sequence
from dataclasses import asdict
from decimal import Decimal
from uuid import UUID, uuid4

from flask import Blueprint, Response, abort, flash, redirect, render_template, request, stream_with_context, url_for
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFError
from sqlalchemy import select

from shop import orders, reports
from shop.forms import AN_ID, OrderForm, ReportForm
from shop.models import Order, Report, Settlement, db

pages = Blueprint("pages", __name__)

STALE = "Nothing was done, because this form had expired. Check what you entered, and send it again."


@pages.get("/")
def order_list() -> ResponseReturnValue:
    return _to_new_form() or _orders_page(OrderForm())


@pages.post("/")
def place_order() -> ResponseReturnValue:
    form = OrderForm()
    if not form.validate():
        return _orders_page(form), 422
    order = Order(id=UUID(form.id.data), email=form.email.data, item=form.item.data, amount=Decimal(form.amount.data))
    placed = orders.place(db.session(), order)
    db.session.commit()
    # The id says only that this form was sent before. Whether it is the same order takes a look at the content.
    if placed is order:
        flash(f"Order {placed.number} is placed.")
    elif (placed.email, placed.item, placed.amount) == (order.email, order.item, order.amount):
        flash(f"You had already placed this, as order {placed.number}. It is billed only once.")
    else:
        form.renew_id()
        problem = (
            f"This was not ordered. The form had already placed order {placed.number} with other details, "
            "and that order stands. Send it again to place this as a second order."
        )
        return _orders_page(form, problem), 409
    return redirect(url_for(".order_list"), 303)


@pages.get("/orders/rows")
def order_rows() -> ResponseReturnValue:
    return render_template("order_rows.html", orders=_latest_orders())


@pages.get("/reports")
def report_list() -> ResponseReturnValue:
    return _to_new_form() or _reports_page(ReportForm())


@pages.post("/reports")
def start_report() -> ResponseReturnValue:
    form = ReportForm()
    if not form.validate():
        return _reports_page(form), 422
    report = Report(id=UUID(form.id.data), email=form.email.data, title=form.title.data)
    started = reports.start(db.session(), report)
    db.session.commit()
    if (started.email, started.title) != (report.email, report.title):
        form.renew_id()
        problem = (
            "This was not started. The form had already started a report with other details. "
            "Send it again to build this as a second report."
        )
        return _reports_page(form, problem), 409
    if started is not report:
        flash("You had already asked for this report.")
    return redirect(url_for(".report_page", id=started.id), 303)


@pages.get("/reports/rows")
def report_rows() -> ResponseReturnValue:
    return render_template("report_rows.html", reports=_latest_reports())


@pages.get("/reports/<uuid:id>")
def report_page(id: UUID) -> ResponseReturnValue:
    return render_template("report.html", report=db.get_or_404(Report, id))


@pages.get("/reports/<uuid:id>/progress")
def report_progress(id: UUID) -> ResponseReturnValue:
    return asdict(reports.progress(db.session(), db.get_or_404(Report, id)))


@pages.post("/reports/<uuid:id>/cancel")
def cancel_report(id: UUID) -> ResponseReturnValue:
    reports.cancel(db.session(), db.get_or_404(Report, id))
    db.session.commit()
    return redirect(url_for(".report_page", id=id), 303)


@pages.post("/reports/<uuid:id>/retry")
def retry_report(id: UUID) -> ResponseReturnValue:
    reports.retry(db.get_or_404(Report, id))
    return redirect(url_for(".report_page", id=id), 303)


@pages.get("/reports/<uuid:id>/orders.csv")
def download_report(id: UUID) -> ResponseReturnValue:
    if db.get_or_404(Report, id).state != "ready":
        abort(404)

    def stream() -> Iterator[str]:  # it runs after the view's own session has been closed
        yield from reports.download(db.session(), id)

    return Response(stream_with_context(stream()), mimetype="text/csv")


@pages.get("/settlements")
def settlement_list() -> ResponseReturnValue:
    latest = db.session.scalars(select(Settlement).order_by(Settlement.cutoff.desc()).limit(30))
    return render_template("settlements.html", settlements=latest)


@pages.errorhandler(CSRFError)
def stale_form(error: CSRFError) -> ResponseReturnValue:
    """A form's token expires after an hour, or with the secret key. It comes back with its input and a new token."""
    if request.endpoint == "pages.place_order":
        return _orders_page(OrderForm(), STALE), 400
    if request.endpoint == "pages.start_report":
        return _reports_page(ReportForm(), STALE), 400
    report = db.get_or_404(Report, (request.view_args or {})["id"])
    problem = "Nothing was done, because this page had expired. Press the button again."
    return render_template("report.html", report=report, problem=problem), 400


def _to_new_form() -> ResponseReturnValue | None:
    """Unless the address has a form's id, redirect to one that does. The browser's history then keeps it."""
    if AN_ID.regex.match(request.args.get("form", "")):
        return None
    return redirect(f"{request.path}?form={uuid4().hex}", 303)


def _orders_page(form: OrderForm, problem: str | None = None) -> str:
    return render_template("orders.html", form=form, problem=problem, orders=_latest_orders())


def _reports_page(form: ReportForm, problem: str | None = None) -> str:
    return render_template("reports.html", form=form, problem=problem, reports=_latest_reports())


def _latest_orders() -> Sequence[Order]:
    return db.session.scalars(select(Order).order_by(Order.number.desc()).limit(10)).all()


def _latest_reports() -> list[tuple[Report, reports.Progress]]:
    latest = db.session.scalars(select(Report).order_by(Report.requested_at.desc()).limit(10)).all()
    return [(report, reports.progress(db.session(), report)) for report in latest]
