"""Which tokens run in each step, and who holds which memory. Plain Python, with no device."""
