"""The HTTP APIs on the engine. Most of its modules need the `serve` extra."""
