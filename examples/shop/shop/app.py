import os
import secrets

import click
from flask import Flask, Response
from flask.cli import with_appcontext
from flask_wtf import CSRFProtect
from sqlalchemy import make_url, text

from shop.models import db
from shop.views import pages

SAMPLE_ORDERS = text("""
INSERT INTO orders (id, email, item, amount)
SELECT gen_random_uuid(), 'sample@example.com', 'Sample ' || n, 1 + n % 90 FROM generate_series(1, :count) AS n""")


def create_app() -> Flask:
    app = Flask("shop")
    app.config.update(
        SQLALCHEMY_DATABASE_URI=make_url(os.environ["OUTBOX_DATABASE_URL"]).set(drivername="postgresql+psycopg"),
        SQLALCHEMY_ENGINE_OPTIONS={"pool_pre_ping": True},
        SECRET_KEY=os.environ.get("SHOP_SECRET_KEY") or secrets.token_hex(),
        SESSION_COOKIE_SAMESITE="Lax",
        TRUSTED_HOSTS=["127.0.0.1", "localhost"],  # there is no login
    )
    db.init_app(app)
    CSRFProtect(app)
    app.register_blueprint(pages)
    app.after_request(add_headers)
    app.cli.add_command(seed)
    return app


def add_headers(response: Response) -> Response:
    response.headers["Content-Security-Policy"] = "default-src 'self'; img-src data:; frame-ancestors 'none'"
    response.headers["Cache-Control"] = "no-store"  # going back must show the lists as they are now
    return response


@click.command()
@click.argument("count", type=click.IntRange(min=1))
@with_appcontext
def seed(count: int) -> None:
    """Add COUNT sample orders, with no invoices or mail, so that a report takes a while."""
    db.session.execute(SAMPLE_ORDERS, {"count": count})
    db.session.execute(text("ANALYZE orders"))
    db.session.commit()
