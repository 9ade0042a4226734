"""A module for each API. It reads a body into the same neutral call, and spells the replies."""
