"""Comparing what two models compute over a prefill and decode steps."""

from ortgdn.verify.compare import Comparison, OutputError, compare

__all__ = ["Comparison", "OutputError", "compare"]
