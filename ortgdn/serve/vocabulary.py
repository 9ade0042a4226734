"""The bytes of each token, and the tokens that a grammar allows next."""

import llguidance
import numpy as np

from ortgdn.engine.request import TokenMask
from ortgdn.errors import OrtgdnError
from ortgdn.folder import ModelFolder
from ortgdn.reference.elementwise import Array
from ortgdn.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Vocabulary:
    """It has the attributes that llguidance's `TokenizerWrapper` reads.

    By itself, llguidance keeps tokens such as `</think>` out of all text. Here only special tokens
    are, so that a grammar need not know whether a tag is one token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, folder: ModelFolder) -> None:
        self._backend, self._size = tokenizer.backend, folder.vocab_size
        self._stops = list(folder.stop_tokens)
        added = self._backend.get_added_tokens_decoder()
        self.eos_token_id = next(iter(self._stops), 0)
        self.special_token_ids = sorted(
            {*self._stops, *(index for index, token in added.items() if token.special)}
        )
        known = llguidance.LLTokenizer(self._backend.to_str(), eos_token=0)
        self.tokens = [known.decode_bytes([token]) for token in range(known.vocab_size)]
        self.tokens += [b""] * (self._size - known.vocab_size)
        for index, token in added.items():
            self.tokens[index] = token.content.encode()
        self._guide = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(self), eos_token=self._stops or None
        )

    def __call__(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def masks(self, grammar: str, count: int) -> list[TokenMask]:
        """One for each of `count` replies."""
        if not self._stops:
            raise OrtgdnError("the model has no stop token, with which to end a constrained reply")
        matcher = llguidance.LLMatcher(self._guide, grammar, log_level=0, limits=_LIMITS)
        GrammarMask(matcher, self._size)([])  # finds most faults before the request is accepted
        return [GrammarMask(matcher.deep_copy(), self._size) for _ in range(count)]


class GrammarMask:
    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int) -> None:
        self._matcher, self._words, self._consumed = matcher, -(-vocab_size // 32), 0
        self.problem: str | None = None

    def __call__(self, reply: list[int]) -> Array:
        self._matcher.consume_tokens(reply[self._consumed :])
        self._consumed = len(reply)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            self.problem = f"the schema cannot be enforced: {cause:.300}"
            raise OrtgdnError(self.problem)
        return np.frombuffer(mask, np.int32)[: self._words]
