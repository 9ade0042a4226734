"""Between text and tokens: the tokenizer and the chat template of a model folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from ortgdn.errors import OrtgdnError
from ortgdn.jsonfile import Settings, read_text

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
OLD_TEMPLATE_FILE = "chat_template.json"

Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        file = folder / TOKENIZER_FILE
        if not file.is_file():
            raise OrtgdnError(f"{file} is missing: add it to the checkpoint and export again")
        definition = read_text(file)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing more specific
            raise OrtgdnError(f"{file} is not a tokenizer ({error}): download it again") from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        settings = Settings.read(folder / TOKENIZER_CONFIG, optional=True)
        self._special = {
            key: token.get("content") if isinstance(token, dict) else token
            for key, token in settings.values.items()
            if key.endswith("_token")
        }
        self.template = _read_template(folder, settings)

    @property
    def end_token(self) -> int | None:
        token = self._special.get("eos_token")
        return self._tokenizer.token_to_id(token) if isinstance(token, str) else None

    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise OrtgdnError("the prompt is not valid Unicode: give it as UTF-8") from error
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def render(self, messages: Messages, **variables: object) -> str:
        """The prompt that asks for the assistant's next turn. The template runs in a sandbox."""
        if self.template is None:
            raise OrtgdnError("the model has no chat template: give the prompt as plain text")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Templates expect transformers' filter, which does not escape for HTML.
        environment.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        given = {**self._special, "add_generation_prompt": True, **variables}
        try:
            template = environment.from_string(self.template, {"raise_exception": _raise})
            return template.render(given, messages=messages)
        except Exception as error:  # a template is a program, and can fail in any way
            raise OrtgdnError(f"the chat template failed ({error}): try without it") from error


class TextStream:
    """Turns tokens into text as they come, holding back a character until all its bytes are in."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._context: list[int] = []
        self._pending: list[int] = []

    def add(self, tokens: Sequence[int], *, last: bool) -> str:
        self._pending += tokens
        text = self._tokenizer.decode(self._context + self._pending)
        if not self._pending or (text.endswith("\N{REPLACEMENT CHARACTER}") and not last):
            return ""
        new = text[len(self._tokenizer.decode(self._context)) :]
        self._context, self._pending = self._pending, []
        return new


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _read_template(folder: Path, settings: Settings) -> str | None:
    if (file := folder / TEMPLATE_FILE).is_file():
        return read_text(file)
    for source in (settings, Settings.read(folder / OLD_TEMPLATE_FILE, optional=True)):
        if "chat_template" in source:
            return source.text("chat_template")
    return None
