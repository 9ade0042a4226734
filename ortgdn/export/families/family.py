"""What a family of checkpoints must say for itself."""

import abc
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import onnx_ir as ir

from ortgdn.errors import OrtgdnError
from ortgdn.export.blocks.mixing import Mixing
from ortgdn.export.blocks.vocabulary import Tables
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.config import ModelConfig
from ortgdn.jsonfile import Settings

_WRAPPER_KEYS = re.compile(
    r"_.*|.*_(config|token_id|version)|architectures|auto_map|model_type|model_name|unsloth_.*"
    r"|(torch_)?dtype|use_cache|language_model_only|tie_word_embeddings"
)
"""Keys beside `text_config` that are applied, or that say nothing of the language model."""


class Family(abc.ABC):
    """One model's `config.json`, read by the family that owns its keys and its tensors' names."""

    model_types: ClassVar[tuple[str, ...]]
    defaults: ClassVar[Mapping[str, Any]]
    """For the keys that a config leaves out, as in transformers."""
    skipped: ClassVar[Mapping[str, str]] = {}
    """What the tensors with these prefixes are, which are not the language model."""
    embedding_name, head_name = "embed_tokens.weight", "lm_head.weight"

    def __init__(self, whole: Settings) -> None:
        self.whole, self.model_type = whole, whole.text("model_type")
        self.notes: list[str] = []
        """What the user should know about how this model was read."""
        text = whole.section("text_config") if "text_config" in whole else whole
        if ignored := [
            key
            for key, value in whole.values.items()
            if value != text.values.get(key) and not _WRAPPER_KEYS.fullmatch(key)
        ]:
            self.notes.append(
                f"ignored {', '.join(ignored)} beside text_config, as transformers does: "
                "a setting applies only inside text_config"
            )
        self.text = text.with_defaults(self.defaults)
        """The language model's own section of the file."""
        self.config = self.read_config()

    @abc.abstractmethod
    def read_config(self) -> ModelConfig: ...

    @abc.abstractmethod
    def layers(self, checkpoint: Checkpoint, mixing: Mixing, x: ir.Value) -> ir.Value:
        """From the embeddings `[B, S, hidden]` to the head's input, through `mixing.finish`."""

    def note_unread(self, **usual: object) -> None:
        """Keys that transformers does not read for this family, each with its harmless value."""
        self.notes += [
            f"ignored {key}, as transformers does for {self.model_type}"
            for key, value in usual.items()
            if self.text.values.get(key, value) != value
        ]

    def vocabulary(self, checkpoint: Checkpoint) -> Tables:
        """The rows of the embedding and the head set `vocab_size`."""
        names, tied = (self.embedding_name, self.head_name), self.config.tied
        sizes = [size for size in map(checkpoint.rows, names) if size] or [self.config.vocab_size]
        if sizes[0] != sizes[-1]:
            raise OrtgdnError(
                f"the embedding has a vocabulary of {sizes[0]} tokens and the output head one of "
                f"{sizes[1]}: resize both, with resize_token_embeddings()"
            )
        if sizes[0] != self.config.vocab_size:
            self.notes.append(
                f"vocab_size is {self.config.vocab_size} in config.json, but the embedding has "
                f"{sizes[0]} rows: used those"
            )
            self.config = dataclasses.replace(self.config, vocab_size=sizes[0])
        embedding, head = (
            checkpoint.matrix(
                name, sizes[0], self.config.hidden_size, tied_to=other if tied else None
            )
            for name, other in (names, names[::-1])
        )
        # As in transformers, a head that was saved with other values is not tied after all.
        return embedding, None if tied and head.equals(embedding) else head
