"""How each handler of a consumer is doing, from the reports in its processes' heartbeats and its failed events."""

from collections import defaultdict
from typing import Any

from outbox.monitoring.snapshot import HandlerState
from outbox.monitoring.subscriptions import matches

FAILING_AFTER = 3  # calls in a row. A breaker waits for different events to fail, which a quiet handler may never get


def summed(reports: list[dict[str, Any]], failed_types: list[Any]) -> list[HandlerState]:
    """`failed_types` has a row for each topic and type of which some events are retrying or dead."""
    by_name = defaultdict(list)
    for report in reports:
        by_name[report["name"]].append(report)
    return [_handler(name, by_name[name], failed_types) for name in sorted(by_name)]


def _handler(name: str, reports: list[dict[str, Any]], failed_types: list[Any]) -> HandlerState:
    """A consumer of schema version 2 reports no route and no failures."""
    calls = sum(each["calls"] for each in reports)
    in_a_row = max(each.get("failed_in_a_row", 0) for each in reports)
    routes = [each["route"] for each in reports if "route" in each]
    failed = [it for it in failed_types if any(it.topic == topic and matches(kind, it.type) for topic, kind in routes)]
    return HandlerState(
        name,
        calls=calls,
        running=sum(each["running"] for each in reports),
        mean_seconds=sum(each["seconds"] for each in reports) / max(calls, 1),
        longest_seconds=max(each["longest"] for each in reports),
        is_slow=any(each["longest"] > each["timeout"] / 2 for each in reports),
        breaker_open=any(each["breaker_open"] for each in reports),
        failures=sum(each.get("failures", 0) for each in reports),
        failed_in_a_row=in_a_row,
        retrying=sum(it.retrying for it in failed),
        is_failing=in_a_row >= FAILING_AFTER and bool(failed),
    )
