"""Rotary position embeddings, in the form that GroupQueryAttention takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ortgdn.arrays import Array
from ortgdn.export.matrix import LazyMatrix
from ortgdn.folder import SPARE_POSITIONS
from ortgdn.fusions.attention.layer import MOST_IN_A_SECTION, Sections
from ortgdn.jsonfile import Settings

_LONGEST_CONTEXT = 2**22


@dataclass(frozen=True)
class Rotary:
    """Text has one position on all three of M-RoPE's axes, which makes that plain RoPE.

    The runtime rotates a multiple of 8 channel pairs. Where a model has fewer, the rest are
    channels that it does not rotate, turned by zero degrees.
    """

    head_size: int
    frequencies: Array
    gain: float
    context_length: int
    sections: Sections = field(default_factory=Sections)

    @property
    def _extra_pairs(self) -> int:
        return -len(self.frequencies) % 8

    @property
    def pairs(self) -> int:
        """The columns of the tables."""
        return len(self.frequencies) + self._extra_pairs

    def reordered(self, heads: LazyMatrix) -> LazyMatrix:
        """The rows of query or key heads, each head's in the `channel_order`."""
        rows = np.arange(heads.rows).reshape(-1, self.head_size)
        return heads.take(rows[:, self.channel_order()])

    def channel_order(self) -> Array:
        """The model's channel for each channel of a query or key head in the graph."""
        pairs, extra = len(self.frequencies), self._extra_pairs
        first, second, spare, rest = np.split(
            np.arange(self.head_size), [pairs, 2 * pairs, 2 * pairs + extra]
        )
        return np.concatenate([first, spare, second, rest])

    def table(self, function: Callable[[Array], Array]) -> LazyMatrix:
        """The cosines or sines at each position, from float32 angles as in transformers."""
        frequencies = np.pad(self.frequencies, (0, self._extra_pairs))
        gains = np.where(np.arange(len(frequencies)) < len(self.frequencies), self.gain, 1)
        return LazyMatrix(
            self.context_length + SPARE_POSITIONS,
            len(frequencies),
            lambda positions, dtype: (
                function(np.outer(positions.astype(np.float32), frequencies)) * gains
            ).astype(dtype),
        )


def read_rotary(
    text: Settings, head_size: int, notes: list[str], sections: Sequence[int] = ()
) -> Rotary:
    """From the keys that all of transformers' models share.

    A model with interleaved M-RoPE gives the default of its `mrope_section` as `sections`.
    """
    # Older configs keep these at the top level or under `rope_scaling`, and say `type`.
    values = {key: text.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    places = [text.section(key).values for key in ("rope_parameters", "rope_scaling")]
    for given in places:
        values |= ({"rope_type": given["type"]} if "type" in given else {}) | given
    if all(places) and places[0] != places[1]:
        notes.append(
            "applied rope_scaling on top of rope_parameters; transformers would drop "
            "rope_parameters, with its rope_theta"
        )
    if (key := "original_max_position_embeddings") in text:
        values[key] = text.values[key]
    rope = Settings(values, text.file)

    channels = int(head_size * min(rope.number("partial_rotary_factor", 1), 2))
    if channels % 2 or not 0 < channels <= head_size:
        raise rope.invalid("partial_rotary_factor", "a share of head_dim that is an even number")
    theta, frequencies = read_frequencies(rope, channels // 2)
    context = text.integer("max_position_embeddings", most=_LONGEST_CONTEXT)
    rotary = Rotary(head_size, frequencies, 1.0, context, _read_sections(rope, sections))
    if rope.choice("rope_type", "default", "yarn") == "yarn":
        return _stretched(rotary, rope, theta)
    return rotary


def read_frequencies(rope: Settings, pairs: int) -> tuple[float, Array]:
    """`rope_theta`, and the angle by which each pair of channels turns for a position."""
    theta = rope.number("rope_theta", 10000.0)
    if not 1 < theta < 1e30:
        raise rope.invalid("rope_theta", "between 1 and 1e30")
    return theta, 1 / np.float32(theta) ** (np.arange(pairs, dtype=np.float32) / pairs)


def _read_sections(rope: Settings, default: Sequence[int]) -> Sections:
    if not default:
        return Sections()
    counts = rope.values.get("mrope_section") or list(default)
    if not isinstance(counts, list) or [type(n) is int and n >= 0 for n in counts] != [True] * 3:
        raise rope.invalid("mrope_section", "three counts of frequencies")
    return Sections("interleaved", *(min(count, MOST_IN_A_SECTION) for count in counts[1:]))


def _stretched(rotary: Rotary, rope: Settings, theta: float) -> Rotary:
    """YaRN slows the pairs that turn rarely within the trained context, and spares the rest."""
    for key in ("mscale", "mscale_all_dim"):
        if key in rope:
            raise rope.invalid(key, "absent; give attention_factor instead")
    trained = rope.integer("original_max_position_embeddings", rotary.context_length)
    factor = rope.number("factor", rotary.context_length / trained)
    if not 1 <= factor <= _LONGEST_CONTEXT / trained:
        raise rope.invalid("factor", f"from 1 to {_LONGEST_CONTEXT // trained}")
    pairs = len(rotary.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times), theta)

    low = pair_that_turns(rope.number("beta_fast", 32))
    high = pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - low) / (high - low or 1e-3), 0, 1)
    return replace(
        rotary,
        frequencies=(rotary.frequencies * (1 - slowed + slowed / factor)).astype(np.float32),
        gain=rope.number("attention_factor", 1 + 0.1 * math.log(factor)),
        context_length=max(rotary.context_length, int(trained * factor)),
    )
