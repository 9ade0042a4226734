"""The exceptions for faults that a user can mend."""


class OrtgdnError(Exception):
    """Bad input or an unsuitable installation. The message gives the cause and the remedy."""


class ContextFull(OrtgdnError):
    """A prompt leaves no room for a reply."""

    def __init__(self, tokens: int, context: int, remedy: str = "shorten it") -> None:
        super().__init__(tokens, context, remedy)
        self.tokens, self.context, self.remedy = tokens, context, remedy

    def __str__(self) -> str:
        return (
            f"a prompt has {self.tokens} tokens, which leaves no room in the context length "
            f"of {self.context}: {self.remedy}"
        )
