"""Generating text from an exported folder: lanes, sampling and speculative decoding."""
