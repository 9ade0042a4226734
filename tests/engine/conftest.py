from support.generation import small, trained  # noqa: F401
