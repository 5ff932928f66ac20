"""The operator's tools: the `outbox` command, the sandbox and the demo."""
