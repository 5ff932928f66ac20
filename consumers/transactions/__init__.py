"""The transaction in which a handler's writes commit together with the claim on its event."""
