"""Sampling settings, as transformers and onnxruntime-genai read them from a model's files."""

from typing import Any

from ortgdn.jsonfile import Settings, is_number

_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_IN_GENAI = ("temperature", "top_k", "top_p", "repetition_penalty")
_TOP_K = 50
"""What both take when a file names none."""
_NOT_APPLIED = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "max_new_tokens", "max_time"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), 0),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "constraints", "token_healing"), 0),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "random_seed"), -1),
    "max_length": 20,
}
"""Each setting that would change a reply, and the value at which it does not."""


def names_sampling(settings: Settings) -> bool:
    return any(key in settings for key in ("do_sample", *_FILTERS))


def from_transformers(settings: Settings) -> dict[str, Any]:
    """Options for `Engine.add`. It is greedy unless `do_sample` is true."""
    if not settings.flag("do_sample", False):
        return {"temperature": 0.0, **_numbers(settings, _PENALTIES)}
    return {"temperature": 1.0, "top_k": _TOP_K, **_numbers(settings, _FILTERS + _PENALTIES)}


def from_genai(search: Settings) -> dict[str, Any]:
    """The same for `genai_config.json`, where `top_p` is 0 unless given, and then does nothing."""
    options = from_transformers(search)
    if not options.get("top_p"):
        options.pop("top_p", None)
        if options.get("top_k") == 0:  # with neither filter, it keeps one token
            options["temperature"] = 0.0
    return options


def for_genai(settings: Settings) -> dict[str, Any]:
    """A `search` section that means there what `settings` mean in transformers.

    It refuses a config with any setting that it does not know.
    """
    search = _numbers(settings, _IN_GENAI)
    if "do_sample" in settings:
        search["do_sample"] = settings.flag("do_sample", False)
    if search.get("top_k") == 0:
        search.setdefault("top_p", 1.0)
    return search


def notes_on(settings: Settings, *, besides: tuple[str, ...] = ()) -> list[str]:
    """On the settings that have no effect here. `besides` are some that need no note."""
    values, name, notes = settings.values, settings.file.name, []
    given = (key for key in _NOT_APPLIED if values.get(key, []) not in ([], {}))
    if ignored := [k for k in given if values[k] != _NOT_APPLIED[k] and k not in besides]:
        notes.append(f"{name} sets {', '.join(ignored)}, which ortgdn does not apply")
    if "do_sample" not in settings and (idle := [key for key in _FILTERS if key in settings]):
        notes.append(
            f"{name} sets {', '.join(idle)} but not do_sample, so replies are greedy by default"
        )
    return notes


def _numbers(settings: Settings, keys: tuple[str, ...]) -> dict[str, Any]:
    numbers = {key: settings.values[key] for key in keys if key in settings}
    for key, value in numbers.items():
        if not is_number(value):
            raise settings.invalid(key, "a number")
        if key == "top_k" and value % 1:
            raise settings.invalid(key, "a whole number")
        numbers[key] = max(int(value), 0) if key == "top_k" else float(value)  # -1 also means all
    return numbers
