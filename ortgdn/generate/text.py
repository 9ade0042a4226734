"""The names that this module held before they moved to `ortgdn.tokenizer`."""

from ortgdn.tokenizer import Messages, TextStream, Tokenizer

__all__ = ["Messages", "TextStream", "Tokenizer"]
