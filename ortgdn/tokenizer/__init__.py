"""Between text and tokens, with the results of transformers' `AutoTokenizer`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ortgdn.errors import OrtgdnError
from ortgdn.tokenizer.files import read_definition
from ortgdn.tokenizer.template import Messages, read_templates, render_chat


class Tokenizer:
    """The tokenizer and the chat template of a checkpoint or a model folder.

    `model_type` is for a folder without its model's `config.json`, such as an adapter's.
    """

    def __init__(self, folder: Path, model_type: str | None = None) -> None:
        self.definition = read_definition(folder, model_type)
        self.backend = self.definition.backend
        self._templates = read_templates(folder, self.definition.settings)
        self.template = self._templates.get("default")

    def named_token(self, name: str) -> int | None:
        """The id of the `eos_token` or the `pad_token`, say."""
        token = self.definition.named_tokens.get(name)
        return None if token is None else self.backend.token_to_id(token)

    @property
    def end_token(self) -> int | None:
        return self.named_token("eos_token")

    def vocabulary(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise OrtgdnError("the prompt is not valid Unicode: give it as UTF-8") from error
        return list(self.backend.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(list(tokens), skip_special_tokens=False))

    def render(self, messages: Messages, **variables: Any) -> str:
        """The prompt that asks for the assistant's next turn. The template runs in a sandbox.

        `variables` are those of `apply_chat_template`: `tools`, `continue_final_message`,
        `add_generation_prompt`, and the template's own, such as `enable_thinking`.
        """
        template = self.template
        if variables.get("tools") is not None:
            template = self._templates.get("tool_use", template)
        if template is None:
            raise OrtgdnError("the model has no chat template: give the prompt as plain text")
        return render_chat(template, messages, self.definition.named_tokens | variables)


def require_in_vocabulary(encoded: Iterable[int], vocab_size: int) -> None:
    """`encoded` is what a tokenizer made of the caller's text."""
    if (highest := max(encoded, default=0)) >= vocab_size:
        raise OrtgdnError(
            f"the tokenizer gives token {highest}, but the model has only {vocab_size}: "
            "use the tokenizer that came with the checkpoint"
        )
