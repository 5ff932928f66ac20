"""A report as text, with the fix for each kind of finding."""

from outbox.console import terminal
from outbox.console.audit.report import KINDS, AuditReport, Kind
from outbox.monitoring.incidents import rewind_command

_TITLES: dict[Kind, str] = {
    "missing": "Marked sent, but missing from Kafka",
    "no_state": "In no state",
    "passed": "Passed by a consumer without processing or parking",
    "removed_unhandled": "Removed from Kafka before a consumer handled them",
    "out_of_order": "First arrivals out of order",
}
_FIXES: dict[Kind, str] = {
    "missing": "`outbox audit --repair` sends them again.",
    "no_state": "`outbox audit --repair` queues them. `outbox doctor` checks the trigger that should have.",
    "passed": "move the consumer back. It skips what it has processed.",
    "removed_unhandled": (
        "`outbox audit --repair` sends those with an id again. Others must come from their producer, unless an "
        "earlier repair has sent them. Then dismiss the incident that `outbox status` shows."
    ),
    "out_of_order": "none can undo it. Check what consumers made of these keys.",
}
_HEADS = ("ID", "CONSUMER", "TOPIC", "PARTITION", "OFFSET", "KEY", "DETAIL")


def print_report(report: AuditReport) -> None:
    since = f" since {terminal.plain(report.since)}" if report.since else ""
    print(f"Read {report.sent_events:,} sent events and {report.messages:,} messages{since}.")
    print(terminal.plain(f"Consumers on this database: {', '.join(report.consumers) or 'none'}."))
    for cause, count in report.removed.items():
        if count:
            print(f"Removed by {cause}, and not lost: {count:,}")
    if report.erased:
        print(f"Gone from Kafka and erased here, so not to be sent again: {report.erased:,}")
    for kind in KINDS:
        if report.counts[kind]:
            _print_findings(report, kind)
    if report.unchecked:
        _print_unchecked(report)
    if report.repair.events:
        _print_repair(report)
    if incidents := report.repair.incidents:
        closed = report.repair.incidents_closed
        what = "that --repair would close:" if closed is None else f"closed: {closed:,} of"
        print(f"\nIncidents {what} {len(incidents):,}")
    print(f"\n{_conclusion(report)}")


def _print_findings(report: AuditReport, kind: Kind) -> None:
    listed = [it for it in report.findings if it.kind == kind]
    print(f"\n{_TITLES[kind]}: {report.counts[kind]:,}")
    rows = [(it.id, it.consumer, it.topic, it.partition, it.offset, it.key, it.detail) for it in listed]
    terminal.print_table(_HEADS, rows)
    if len(listed) == report.limit < report.counts[kind]:
        print("Raise --limit to list more.")
    print(f"Fix: {_FIXES[kind]}")
    for it in report.rewinds if kind == "passed" else ():
        print(" ", terminal.plain(rewind_command(it.consumer, it.topic, it.partition, it.offset)))


def _print_unchecked(report: AuditReport) -> None:
    print("\nNot checked:")
    for it in report.unchecked:
        names = [f"{what} {name}" for what, name in (("topic", it.topic), ("consumer", it.consumer)) if name]
        subject = ", ".join(["FAILED" if it.failed else f"{it.count:,}", *names])
        print(terminal.plain(f"  {subject}: {it.reason}."))


def _print_repair(report: AuditReport) -> None:
    repair = report.repair
    if repair.queued is None:
        print(f"\nEvents that --repair would send again: {repair.events:,}")
    else:
        print(f"\nEvents queued for the relay again: {repair.queued:,} of {repair.events:,}")
        if repair.queued < repair.events:
            print("The others were repaired, cancelled or pruned meanwhile.")
    if repair.unordered_keys:
        print(f"Keys whose order cannot be restored, because later events are ahead: {repair.unordered_keys:,}")
        terminal.print_table(("TOPIC", "KEY"), [(it["topic"], it["key"]) for it in repair.keys])


def _conclusion(report: AuditReport) -> str:
    failed = any(it.failed for it in report.unchecked)
    if total := sum(report.counts.values()):
        return f"{total:,} finding{'s' * (total != 1)}." + " The audit is incomplete." * failed
    return "The audit is incomplete, so this is not a clean result." if failed else "No findings."
