"""The exception for faults that a user can mend."""


class OrtgdnError(Exception):
    """Bad input or an unsuitable installation. The message gives the cause and the remedy."""
