from outbox.consumers import Consumer

billing = Consumer("billing")


@billing.handler("orders")
def invoice(event, session):
    pass
