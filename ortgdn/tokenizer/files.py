"""One tokenizer from the files that describe it, which often disagree.

transformers takes only the vocabulary and the merges from a Qwen `tokenizer.json`. The split rule
comes from the tokenizer's class, and the added tokens from `tokenizer_config.json`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from ortgdn.errors import OrtgdnError
from ortgdn.jsonfile import Settings, read_text

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
VOCABULARY, MERGES = "vocab.json", "merges.txt"


def _split_rule(letter: str, not_symbol: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letter}+|\p{{N}}"
        rf"| ?[^\s{not_symbol}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


QWEN2, QWEN3_5 = "Qwen2Tokenizer", "Qwen3_5Tokenizer"
_SPLIT_RULES = {
    QWEN2: _split_rule(r"\p{L}", r"\p{L}"),
    QWEN3_5: _split_rule(r"[\p{L}\p{M}]", r"\p{L}\p{M}"),  # keeps combining marks in their word
}
_CLASS_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_IMPOSED_CLASS = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), QWEN3_5)
"""For these model types transformers overrules the class that the files name."""
_DEFAULT_CLASS = {"qwen3_next": QWEN2} | dict.fromkeys(
    ("qwen3_5_text", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"), QWEN3_5
)
_STANDARD_NAMES = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Definition:
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]
    """The text of `eos_token` and its like."""
    settings: Settings
    as_saved: bool
    """Whether `tokenizer.json` alone gives this tokenizer."""
    notes: list[str]


def has_tokenizer(folder: Path) -> bool:
    return (folder / TOKENIZER_FILE).exists() or all(
        (folder / name).exists() for name in (VOCABULARY, MERGES)
    )


def read_definition(folder: Path, model_type: str | None) -> Definition:
    settings = Settings.read(folder / TOKENIZER_CONFIG, optional=True)
    kind = _tokenizer_class(folder, settings, model_type)
    backend = _read_backend(folder, kind)
    saved = backend.get_added_tokens_decoder()
    if kind:
        backend = _rebuilt(backend, kind, settings.flag("add_prefix_space", False))
    backend.no_padding()
    backend.no_truncation()

    listed = _listed_tokens(folder, settings, saved)
    named, extra = _special_tokens(folder, settings, _CLASS_TOKENS if kind else {})
    backend.add_tokens([listed[index] for index in sorted(listed)])
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([t for t in (*named.values(), *extra) if t.content not in known])
    backend.encode_special_tokens = settings.flag("split_special_tokens", False)

    notes = []
    for index, token in (*listed.items(), *saved.items()):
        if (given := backend.token_to_id(token.content)) != index:
            fate = (
                f"is not in {TOKENIZER_CONFIG}, so it is split"
                if given is None
                else f"gets {given}"
            )
            notes.append(f"the added token {token.content} ({index}) {fate}, as in transformers")
            break
    if kind and settings.text("pretokenize_regex", _SPLIT_RULES[kind]) != _SPLIT_RULES[kind]:
        notes.append(
            f"text is split by {kind}'s rule, as in transformers, not by pretokenize_regex"
        )
    if added := backend.encode("").tokens:
        notes.append(f"transformers adds {' '.join(added)} to a plain prompt, and ortgdn does not")
    as_saved = not kind and repr(saved) == repr(backend.get_added_tokens_decoder())
    return Definition(backend, {n: t.content for n, t in named.items()}, settings, as_saved, notes)


def _tokenizer_class(folder: Path, settings: Settings, model_type: str | None) -> str | None:
    """The class that rebuilds the tokenizer, or None if `tokenizer.json` stands as it is.

    It does in an exported folder, which has no `config.json`.
    """
    model_type = model_type or Settings.read(folder / "config.json", optional=True).text(
        "model_type", ""
    )
    if not model_type and (folder / TOKENIZER_FILE).exists():
        return None
    named = settings.text("tokenizer_class", _DEFAULT_CLASS.get(model_type, ""))
    kind = _IMPOSED_CLASS.get(model_type, named.removesuffix("Fast"))
    return kind if kind in _SPLIT_RULES else None


def _read_backend(folder: Path, kind: str | None) -> tokenizers.Tokenizer:
    file = folder / TOKENIZER_FILE
    if file.is_file():
        definition = read_text(file)
    elif kind and has_tokenizer(folder):
        file = folder / VOCABULARY
        lines = read_text(folder / MERGES).splitlines()
        merges = [line for line in lines if line and not line.startswith("#version")]
        model = {"type": "BPE", "vocab": Settings.read(file).values, "merges": merges}
        definition = json.dumps({"model": model})
    else:
        raise OrtgdnError(f"{file} is missing: add it to the checkpoint and export again")
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing more specific
        raise OrtgdnError(f"{file} is not a tokenizer ({error}): mend or replace it") from error


def _rebuilt(saved: tokenizers.Tokenizer, kind: str, prefix_space: bool) -> tokenizers.Tokenizer:
    model = saved.model
    if isinstance(model, tokenizers.models.BPE):
        model.dropout = model.unk_token = None
        model.byte_fallback = model.ignore_merges = False
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_SPLIT_RULES[kind]), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False),
        ]
    )
    backend.post_processor = saved.post_processor
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _listed_tokens(
    folder: Path, settings: Settings, saved: dict[int, AddedToken]
) -> dict[int, AddedToken]:
    """The added tokens by the ids that the files give them."""
    if "added_tokens_decoder" not in settings:
        older = Settings.read(folder / ADDED_TOKENS, optional=True)
        return {i: AddedToken(text) for text in older.values for i in older.integers(text)} | saved
    listed = settings.section("added_tokens_decoder")
    if not all(key.isdecimal() for key in listed.values):
        raise settings.invalid("added_tokens_decoder", "an object whose keys are token ids")
    return {int(key): _token(listed, key, value) for key, value in listed.values.items()}


def _special_tokens(
    folder: Path, settings: Settings, defaults: dict[str, str]
) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """The tokens that have a name, and the other special ones, in the order that gives them ids."""
    sources = [settings]
    if "added_tokens_decoder" not in settings:
        sources.append(Settings.read(folder / SPECIAL_TOKENS, optional=True))
    named: dict[str, AddedToken | None] = dict.fromkeys(_STANDARD_NAMES)
    named |= {name: AddedToken(text, special=True) for name, text in defaults.items()}
    extra = []
    for source in sources:
        named |= dict.fromkeys(source.nulls & named.keys())
        values = source.values.copy()
        key = "extra_special_tokens"
        others = values.get(key) or values.get(key := "additional_special_tokens", [])
        if isinstance(others, dict):
            values |= others
        elif isinstance(others, list):
            extra += [_token(source, key, value, special=True) for value in others]
        for name, value in values.items():
            if name.endswith("_token") and isinstance(value, str | dict):
                named[name] = _token(source, name, value, special=True)
    return {name: token for name, token in named.items() if token and token.content}, extra


def _token(source: Settings, key: str, value: Any, **flags: bool) -> AddedToken:
    fields = Settings(value if isinstance(value, dict) else {"content": value}, source.file)
    if not isinstance(fields.values.get("content"), str):
        raise source.invalid(key, "a token's text, or an object with it as its content")
    given = {flag: fields.flag(flag, False) for flag in _FLAGS if flag in fields}
    return AddedToken(fields.text("content"), **given | flags)
