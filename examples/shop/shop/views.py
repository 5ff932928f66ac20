from collections.abc import Iterator
from dataclasses import asdict
from decimal import Decimal
from uuid import UUID

from flask import Blueprint, Response, abort, redirect, render_template, stream_with_context, url_for
from flask.typing import ResponseReturnValue
from sqlalchemy import select

from shop import orders, reports
from shop.forms import OrderForm, ReportForm
from shop.models import Order, Report, Settlement, db

pages = Blueprint("pages", __name__)


@pages.route("/", methods=["GET", "POST"])
def order_list() -> ResponseReturnValue:
    form = OrderForm()
    if form.validate_on_submit():
        order = Order(
            id=UUID(form.id.data), email=form.email.data, item=form.item.data, amount=Decimal(form.amount.data)
        )
        orders.place(db.session(), order)
        db.session.commit()
        return redirect(url_for(".order_list"), 303)
    latest = db.session.scalars(select(Order).order_by(Order.number.desc()).limit(10))
    return render_template("orders.html", form=form, orders=latest), 422 if form.errors else 200


@pages.route("/reports", methods=["GET", "POST"])
def report_list() -> ResponseReturnValue:
    form = ReportForm()
    if form.validate_on_submit():
        report = Report(id=UUID(form.id.data), email=form.email.data, title=form.title.data)
        reports.start(db.session(), report)
        db.session.commit()
        return redirect(url_for(".report_page", id=report.id), 303)
    latest = db.session.scalars(select(Report).order_by(Report.requested_at.desc()).limit(10))
    return render_template("reports.html", form=form, reports=latest), 422 if form.errors else 200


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
