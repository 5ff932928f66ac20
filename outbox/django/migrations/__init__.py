"""One migration for each version of the schema. Each is pinned to its version, and never changes once released."""
