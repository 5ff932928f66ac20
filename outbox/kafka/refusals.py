"""Why Kafka refuses a connection, and what to do about it."""

import re
from typing import NamedTuple

PROTOCOL = "Set security.protocol in [kafka] to that of the listener: PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"
# What librdkafka logs: (the cause, the fix). The first that matches counts.
_REFUSALS = {
    r"certificate verify failed": (
        "Kafka's certificate is not trusted",
        "Set ssl.ca.location in [kafka] to the CA that signed it, and use a host name that the certificate lists",
    ),
    r"alert (bad certificate|certificate \w+|unknown ca)": (
        "Kafka refuses our client certificate, or wants one",
        "Set ssl.certificate.location and ssl.key.location in [kafka] to one that the brokers trust",
    ),
    r"connecting to a PLAINTEXT broker": ("Kafka hangs up on TLS, so the listener may have none", PROTOCOL),
    r"not valid in current SASL state": ("Kafka's listener has no SASL", PROTOCOL),
    r"supported mechanisms: (?P<offered>[\w,-]+)": (
        "Kafka does not offer that SASL mechanism",
        "Set sasl.mechanism in [kafka] to one of {offered}",
    ),
    r'SASL authentication error: .*("status"|OAUTHBEARER)': (
        "Kafka refuses the OAuth token",
        "Check the identity, audience, scope and expiry of the token that kafka_oauth gives, and this machine's clock",
    ),
    r"SASL authentication error": (
        "Kafka refuses the login",
        "Correct sasl.username, sasl.password and sasl.mechanism in [kafka]",
    ),
}


class Refusal(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


def refusal_in(complaint: str) -> Refusal | None:
    broker = re.search(r"://([^/\s]+)/", complaint)
    for pattern, (cause, fix) in _REFUSALS.items():
        if found := re.search(pattern, complaint):
            return Refusal(f"{cause} ({broker[1]})" if broker else cause, fix.format(**found.groupdict()))
    return None
