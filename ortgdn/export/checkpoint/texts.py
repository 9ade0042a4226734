"""The files of a checkpoint's tokenizer and chat template."""

from ortgdn.tokenizer import files, template

TOKENIZER_FILES = (
    files.TOKENIZER_FILE,
    files.TOKENIZER_CONFIG,
    files.SPECIAL_TOKENS,
    files.ADDED_TOKENS,
    files.VOCABULARY,
    files.MERGES,
)
TEMPLATE_FILES = (template.TEMPLATE_FILE, template.OLD_TEMPLATE_FILE, template.TOOL_TEMPLATE_FILE)
COMPAT_FOLDER = "tokenizer-compat"
"""Where a checkpoint whose own tokenizer is code keeps those files."""
TEXT_FILES = tuple(
    f"{inside}{name}"
    for inside in ("", f"{COMPAT_FOLDER}/")
    for name in (*TOKENIZER_FILES, *TEMPLATE_FILES)
)
"""All of them, wherever they may lie."""
