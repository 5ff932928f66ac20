import typer


def demo() -> None:
    """Run a small shop on a throwaway PostgreSQL and Kafka, kill its relay and consumer, and count what arrived."""
    from outbox.console.demo.scenario import run

    if not run():
        raise typer.Exit(1)
