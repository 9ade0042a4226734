"""OpenAI's HTTP API on the engine. Its modules need the `serve` extra."""
