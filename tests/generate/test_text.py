"""Streaming, the chat template and prompt lookup."""

from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers

import ortgdn
from ortgdn.generate.drafters import NgramDrafter
from ortgdn.tokenizer import Tokenizer
from ortgdn.tokenizer.stream import TextStream
from support.checkpoints import copy_of, edit_json

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "é <b>"}]
TEMPLATE = """\
{% for message in messages %}
  {% if loop.index > 9 %}{% break %}{% endif %}
<{{ message.role }}>{{ message | tojson }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt and enable_thinking is not false %}<think>{% endif %}
"""


@pytest.fixture
def folder(small, tmp_path):
    return copy_of(small / "target", tmp_path / "model")


def test_characters_are_streamed_whole(small):
    tokenizer = Tokenizer(small / "target")
    stream, tokens = TextStream(tokenizer), tokenizer.encode("aé漢🙂b")
    pieces = [stream.add(token) for token in tokens]
    assert [piece for piece in pieces if piece] == list("aé漢🙂b")
    assert (stream.add(tokens[1]), stream.close()) == ("", "\N{REPLACEMENT CHARACTER}")


def test_any_bytes_stream_as_they_decode_and_are_never_held_long(small):
    """Tokens may end inside a character, one after the other, and some ids spell nothing."""
    tokenizer, random = Tokenizer(small / "target"), np.random.default_rng(0)
    letters = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(spelled, _)] = letters.pre_tokenize_str("🙂漢\N{REPLACEMENT CHARACTER}")
    pieces = [*dict.fromkeys(spelled), "a", spelled[2:4] + spelled[:2], spelled[:2], spelled[7:]]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer.backend.model = tokenizers.models.BPE(vocabulary, [])
    for _ in range(300):
        choices = random.choice([*range(len(pieces)), 9999], random.integers(1, 6))
        tokens, stream = random.choice(choices, 60).tolist(), TextStream(tokenizer)
        text = "".join(map(stream.add, tokens))
        assert len(rest := stream.close()) < 16
        assert text + rest == tokenizer.decode(tokens)


def test_a_decoder_that_takes_text_back_does_not_end_the_stream(small):
    tokenizer = Tokenizer(small / "target")
    tokenizer.backend.model = tokenizers.models.BPE({"<0x0A>": 0, "<0xFF>": 1, "word": 2}, [])
    tokenizer.backend.decoder = tokenizers.decoders.ByteFallback()
    stream = TextStream(tokenizer)
    assert "".join(map(stream.add, [2, 0, 1, 2, 2])) == "word\n\N{REPLACEMENT CHARACTER}wordword"


def test_streamed_pieces_add_up_to_the_text(small):
    pieces = [[], []]
    generation = ortgdn.Generator(small / "target", draft="ngram").generate(
        ["ab", "cd"], max_new_tokens=30, on_text=lambda index, text: pieces[index].append(text)
    )
    assert ["".join(texts) for texts in pieces] == [result.text for result in generation.results]
    assert min(map(len, pieces)) > 1


@pytest.mark.parametrize("place", ["file", "config"])
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_template_renders_as_in_transformers(folder, place, variables):
    transformers = pytest.importorskip("transformers")
    if place == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    else:
        edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        MESSAGES, tokenize=False, add_generation_prompt=True, **variables
    )
    assert Tokenizer(folder).render(MESSAGES, **variables) == expected


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),  # one token is too weak a match
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 1, 2, 8, 9, 1, 2], [8, 9, 1]),  # the latest match
        ([5, 1, 2, 7, 1, 2, 8, 5, 1, 2], [7, 1, 2]),  # the longest match
        ([4, 4, 4], [4, 4, 4]),
    ],
)
def test_prompt_lookup(history, expected):
    request = SimpleNamespace(tokens=history)
    assert NgramDrafter().propose({0: request}, {0: 3})[0].tokens == expected
