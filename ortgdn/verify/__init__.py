"""Comparing what two models compute over a prefill and decode steps."""
