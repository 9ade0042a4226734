"""OpenAI's `reasoning_effort`, as the variables of a chat template."""

import re
from typing import Any, Literal, get_args

from ortgdn.errors import OrtgdnError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_LEVELS = get_args(Effort)[1:]


def effort_variables(effort: str, template: str) -> dict[str, Any]:
    """With the nearest level that the template names."""
    quoted = re.findall(r"""(?<=['"])\w+(?=['"])""", template)
    if effort == "none":
        off = {"reasoning_effort": "off"} if "off" in quoted else {}
        return {"enable_thinking": False, **off}
    if effort not in _LEVELS:
        raise OrtgdnError(f"the effort is {effort!r}: use one of none, {', '.join(_LEVELS)}")
    wanted = _LEVELS.index(effort)
    named = [i for i, name in enumerate(_LEVELS) if name in quoted]
    nearest = min(reversed(named), key=lambda i: abs(i - wanted), default=wanted)
    return {"enable_thinking": True, "reasoning_effort": _LEVELS[nearest]}
