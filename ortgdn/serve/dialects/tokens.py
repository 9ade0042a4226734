"""The tokenizer's routes, with vLLM's fields."""

from pydantic import Field

from ortgdn.arguments import token_ids
from ortgdn.serve.dialects.body import Body, Json, Objects, Tokens
from ortgdn.serve.dialects.chat_completions import ChatBody
from ortgdn.serve.dialects.dialect import Site
from ortgdn.serve.errors import ApiError


class _TokenizeBody(ChatBody):
    messages: Objects = Field([])
    prompt: str | None = None


class _DetokenizeBody(Body):
    tokens: Tokens


def tokenize(site: Site, data: bytes) -> Json:
    body = site.parse(_TokenizeBody, data)
    if (body.prompt is None) != bool(body.messages):
        raise ApiError(400, "give either prompt or messages", param="prompt")
    if body.prompt is None:
        tokens = site.assistant.tokens(body.chat())
    else:
        tokens = site.assistant.prompter.encode(body.prompt, any_length=True)
    return {"count": len(tokens), "max_model_len": site.engine.context_length, "tokens": tokens}


def detokenize(site: Site, data: bytes) -> Json:
    tokens = token_ids(
        "tokens", site.parse(_DetokenizeBody, data).tokens, site.engine.folder.vocab_size
    )
    return {"prompt": site.engine.tokenizer.decode(tokens)}


def tokenizer_info(site: Site) -> Json:
    """What lm-eval needs to do without a tokenizer of its own."""
    tokenizer = site.engine.tokenizer
    return {
        "eos_token": None,
        **tokenizer.definition.named_tokens,
        "chat_template": tokenizer.template,
    }
