from django.core.mail import EmailMessage

import outbox.django
from outbox.consumers import Event
from shop.events import InvoiceIssued, OrderPlaced
from shop.models import Invoice

billing = outbox.django.Consumer("shop-billing")


@billing.handler(OrderPlaced)
def issue_invoice(event: Event[OrderPlaced]) -> None:
    invoice = Invoice.objects.create(order_id=event.data.order_id, total=event.data.total)
    outbox.django.record(InvoiceIssued(invoice.pk, invoice.order.email))


@billing.external(InvoiceIssued)
def mail_invoice(event: Event[InvoiceIssued]) -> None:
    """Mail cannot be rolled back, so it is sent at least once, with an id by which the receiver can tell a repeat."""
    headers = {"Message-ID": f"<{event.idempotency_key}@shop.example>"}
    EmailMessage(f"Invoice {event.data.invoice_id}", "Thank you.", to=[event.data.email], headers=headers).send()
