"""Running many requests at once: `Engine` and the parts behind it."""
