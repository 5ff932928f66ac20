import typer


def demo() -> None:
    """Run a small shop on a throwaway PostgreSQL and Kafka, kill its relay and consumer, and count what arrived."""
    from outbox.console.demo.story import tell

    if not tell():
        raise typer.Exit(1)
