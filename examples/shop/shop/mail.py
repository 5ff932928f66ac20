"""Mail cannot be rolled back, so a transaction only records it, and an external handler sends it."""

import os
import smtplib
from dataclasses import dataclass
from email.message import EmailMessage

from sqlalchemy.orm import Session

import outbox
from outbox.consumers import Event
from shop.worker import consumer


@dataclass
class Mail:
    to: str
    subject: str  # never a user's text, which belongs in the body
    body: str


def send_on_commit(session: Session, mail: Mail) -> None:
    outbox.record(session, "shop.mail", mail)


@consumer.external("shop.mail", concurrency=4)
def deliver(event: Event[Mail]) -> None:
    message = EmailMessage()
    message["From"] = "shop@example.com"
    message["To"] = event.data.to
    message["Subject"] = event.data.subject
    message["Date"] = event.time
    # A crash just after sending repeats the mail. Its id stays the same, so the receiver can drop the copy.
    message["Message-ID"] = f"<{event.idempotency_key}@example.com>"
    message.set_content(event.data.body, cte="quoted-printable")
    with smtplib.SMTP("127.0.0.1", int(os.environ.get("SHOP_SMTP_PORT", "8025")), "localhost", timeout=10) as smtp:
        smtp.send_message(message)
