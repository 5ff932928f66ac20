from dataclasses import asdict, astuple
from typing import Annotated, Any

import typer

from outbox.console import options, terminal
from outbox.errors import OutboxError


def schedules(
    name: Annotated[str | None, typer.Argument(help="Show this schedule's runs.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="With a name: how many of the latest runs.")] = 20,
    forget: Annotated[bool, typer.Option("--forget", help="With a name: it has been removed on purpose.")] = False,
    json: options.Json = False,
    database_url: options.DatabaseUrl = None,
    schema: options.Schema = None,
    config: options.Config = None,
) -> None:
    """Show each schedule's last run, its outcome and the next run, and whether it is overdue."""
    from outbox.db.connection import DatabaseConnection
    from outbox.monitoring.schedules import ScheduleReader, ScheduleState
    from outbox.relay.timers import cron

    settings = options.start(config=config, database_url=database_url, schema=schema)
    if forget and name is None:
        raise OutboxError("--forget needs a schedule's name.")
    with DatabaseConnection.for_tool(settings) as connection:
        report = ScheduleReader(connection.rows)
        if name is None:
            found = {
                name: ScheduleState(name, it.cron, it.timezone.key, None, "no relay has loaded it", None, 0, False)
                for name, it in cron.read(settings).items()
            } | {state.name: state for state in report.states()}
            heads: tuple[str, ...] = ("NAME", "CRON", "ZONE", "LAST RUN", "OUTCOME", "NEXT RUN", "SKIPPED", "")
            _print(heads, [found[each] for each in sorted(found)], "No schedules.", json=json)
        elif forget:
            report.forget(name)
            print(f"Forgot {terminal.plain(name)}. A relay that still has it will bring it back.")
        else:
            heads = ("FOR", "FIRED", "EVENT", "OUTCOME", "SKIPPED")
            _print(heads, report.runs(name, runs), "No runs yet.", json=json)


def _print(heads: tuple[str, ...], items: list[Any], nothing: str, *, json: bool) -> None:
    if json:
        terminal.print_json_array(map(asdict, items))
    elif items:
        terminal.print_table(heads, ([_cell(value) for value in astuple(item)] for item in items))
    else:
        print(nothing)


def _cell(value: object) -> object:
    return "OVERDUE" * value if isinstance(value, bool) else value
