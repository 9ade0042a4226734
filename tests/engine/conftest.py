from support.generation import small  # noqa: F401
