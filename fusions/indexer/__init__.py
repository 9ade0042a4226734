"""The indexer, which chooses the keys that attention reads."""
