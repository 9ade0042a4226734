"""The bytes of each token, and the tokens that a grammar or a thinking budget allows next."""

import codecs

import llguidance
import numpy as np

from ortgdn.arrays import Array
from ortgdn.chat.prompt import any_of, plain_tokenizer
from ortgdn.chat.schemas import unenforceable
from ortgdn.engine.request import FixedMask, TokenMask, mask_words
from ortgdn.errors import OrtgdnError
from ortgdn.folder import ModelFolder
from ortgdn.tokenizer import Tokenizer

THINK_END = "\n</think>\n\n"
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class Guide:
    """It has the attributes that llguidance's `TokenizerWrapper` reads.

    By itself, llguidance keeps tokens such as `</think>` out of all text. Here only special tokens
    are, and never a reply's own tags, so that a grammar need not know whether a tag is one token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, folder: ModelFolder) -> None:
        backend, self._stops = tokenizer.backend, list(folder.stop_tokens)
        self.words = mask_words(folder.vocab_size)
        """In a mask."""
        added = backend.get_added_tokens_decoder()
        self.eos_token_id = next(iter(self._stops), 0)
        special = (i for i, token in added.items() if token.special and token.content not in _TAGS)
        self.special_token_ids = sorted({*self._stops, *special})
        self._ids = {added[i].content: i for i in added.keys() - self.special_token_ids}
        self._added, self._plain = any_of(self._ids), plain_tokenizer(backend)
        known = llguidance.LLTokenizer(backend.to_str(), eos_token=0)
        self.tokens = [known.decode_bytes([token]) for token in range(known.vocab_size)]
        self.tokens += [b""] * (folder.vocab_size - known.vocab_size)
        for index, token in added.items():
            self.tokens[index] = token.content.encode()
        self._guide = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(self), eos_token=self._stops or None
        )

    def __call__(self, text: str) -> list[int]:
        """The tokens of text that is forced. They spell it byte for byte, and none is special."""
        tokens = []
        for index, part in enumerate(self._added.split(text)):
            tokens += [self._ids[part]] if index % 2 else self._plain.encode(part).ids
        return tokens

    def masks(self, grammar: str, count: int) -> list["GrammarMask"]:
        """One for each of `count` replies."""
        if not self._stops:
            raise OrtgdnError("the model has no stop token, with which to end a constrained reply")
        matcher = llguidance.LLMatcher(self._guide, grammar, log_level=0, limits=_LIMITS)
        GrammarMask(matcher, self.words)([])  # finds most faults before the request is accepted
        return [GrammarMask(matcher.deep_copy(), self.words) for _ in range(count)]


class GrammarMask:
    def __init__(self, matcher: llguidance.LLMatcher, words: int) -> None:
        self._matcher, self._words, self._consumed = matcher, words, 0
        self.problem: OrtgdnError | None = None

    def __call__(self, reply: list[int]) -> Array:
        self._matcher.consume_tokens(reply[self._consumed :])
        self._consumed = len(reply)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self.problem = unenforceable(self._matcher.get_error())
            raise self.problem
        return np.frombuffer(mask, np.int32)[: self._words]


class BudgetMask:
    """Closes reasoning that has taken `budget` tokens, and otherwise leaves it to `grammar`.

    Unless the template has `opened` the reasoning, the model may.
    """

    def __init__(self, guide: Guide, budget: int, opened: bool, grammar: TokenMask | None) -> None:
        self._guide, self._budget, self._opened, self._grammar = guide, budget, opened, grammar
        self._everything = np.full(guide.words, -1, np.int32)
        self._closing: list[int] | None = None
        """Once the budget is spent: the tokens with which the reply must go on from `_start`."""
        self._start = 0

    def __call__(self, reply: list[int]) -> Array:
        if self._closing is None and len(reply) >= self._budget:
            self._closing, self._start = self._closing_of(reply), len(reply)
        if not self._closing or len(reply) >= self._start + len(self._closing):
            return self._grammar(reply) if self._grammar else self._everything
        token = self._closing[len(reply) - self._start]
        return FixedMask.of([token], 32 * self._guide.words).words

    def _closing_of(self, reply: list[int]) -> list[int] | None:
        """None if it is too soon to tell, as inside a character."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = decoder.decode(b"".join([self._guide.tokens[token] for token in reply]))
        if not self._opened and not text.startswith("<think>"):
            return None if "<think>".startswith(text) else []
        if "</think>" in text:
            return []
        return None if decoder.getstate()[0] else self._guide(THINK_END)
