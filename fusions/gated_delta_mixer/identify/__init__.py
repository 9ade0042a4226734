"""Deciding which layer a region computes, if any. `search` leads through the steps."""
