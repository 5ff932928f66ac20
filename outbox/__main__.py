from outbox.console.cli import main

main()
