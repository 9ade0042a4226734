"""Fields by which some API or server changes an answer.

A body that has one must obey it or refuse it. Fields that are not here are ignored.
"""

from typing import Any

_BY_REMEDY = {
    "use tools and tool_choice": ("functions function_call"),
    "the model takes no audio and no embeddings": ("audio audio_data input_embeds prompt_embeds"),
    "give images and videos as parts of a message's content": (
        "image images image_data video videos video_data multimodal_data"
    ),
    "give max_pixels, detail or fps in the part": (
        "mm_processor_kwargs media_io_kwargs vl_high_resolution_images"
    ),
    "offer a tool, and run it in the client": (
        "web_search_options search_parameters enable_search plugins mcp_servers container"
    ),
    "write the model's fill-in-the-middle tokens into the prompt": (
        "suffix input_prefix input_suffix"
    ),
    "use logprobs, with echo for the prompt's": ("prompt_logprobs return_logprob n_probs"),
    "use stop strings": ("stop_token_ids stop_regex include_stop_str_in_output no_stop_trim"),
    "use a JSON schema as the response's format": (
        "structured_outputs structural_tag guided_json guided_regex guided_choice "
        "guided_grammar guided_whitespace_pattern grammar regex ebnf json_schema format"
    ),
    "use logit_bias": (
        "allowed_token_ids bad_words bad_words_ids banned_strings banned_tokens suppress_tokens "
        "logits_processors custom_logit_processor custom_params vllm_xargs"
    ),
    "ask for n choices with logprobs": ("best_of use_beam_search num_beams early_stopping"),
    "use temperature, top_k, top_p, min_p and the penalties": (
        "top_a tfs tfs_z typical_p typical typ_p top_n_sigma mirostat mirostat_mode "
        "dry_multiplier xtc_probability dynatemp_range smoothing_factor epsilon_cutoff "
        "eta_cutoff samplers sampler_order do_sample length_penalty no_repeat_ngram_size "
        "repeat_penalty repeat_last_n repetition_detection sampling_params options"
    ),
    "use this API's own limit on tokens, or min_tokens": (
        "n_predict num_predict max_new_tokens max_length min_new_tokens min_length"
    ),
    "shorten the prompt in the client": (
        "truncate_prompt_tokens truncate transforms context_management compaction"
    ),
    "use enable_thinking, thinking_budget or this API's own field": (
        "think thinking reasoning reasoning_effort reasoning_budget thinking_budget_tokens "
        "include_reasoning separate_reasoning reasoning_format"
    ),
    "give the template's variables as chat_template_kwargs": (
        "chat_template template documents raw"
    ),
    "export the adapter, and serve that": ("lora lora_path lora_request adapter_id"),
    "ask for that in a message": ("verbosity"),
    "this server has no such service": ("background conversation thread moderation"),
    "it belongs to another API": (
        "messages input prompt system instructions previous_response_id tools tool_choice "
        "parallel_tool_calls response_format text output_config output_format n echo logprobs "
        "top_logprobs stop stop_sequences max_tokens max_completion_tokens max_output_tokens "
        "chat_template_kwargs enable_thinking thinking_budget thinking_token_budget "
        "continue_final_message add_generation_prompt"
    ),
}
FOREIGN = {name: remedy for remedy, names in _BY_REMEDY.items() for name in names.split()}
_WITHOUT_EFFECT: dict[str, Any] = {
    **dict.fromkeys(
        ("n", "best_of", "num_beams", "tfs", "tfs_z", "typical_p", "typical", "typ_p"), 1
    ),
    **dict.fromkeys(("length_penalty", "repeat_penalty"), 1),
    **dict.fromkeys(
        ("do_sample", "include_reasoning", "separate_reasoning", "add_generation_prompt"), True
    ),
    **dict.fromkeys(("n_predict", "num_predict", "reasoning_budget"), -1),
    **dict.fromkeys(("think", "thinking", "reasoning", "enable_thinking", "prompt_logprobs"), None),
    **dict.fromkeys(("thinking_budget", "thinking_token_budget", "thinking_budget_tokens"), None),
    "verbosity": "medium",
}
"""For the others, that is anything empty, zero or false."""


def changes_the_answer(name: str, value: Any) -> bool:
    if name not in FOREIGN or value is None:
        return False
    return value != _WITHOUT_EFFECT[name] if name in _WITHOUT_EFFECT else bool(value)
