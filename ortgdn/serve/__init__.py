"""The HTTP APIs on the engine. Its modules need the `serve` extra."""
