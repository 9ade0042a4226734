"""`ortgdn chat`."""

from typing import Annotated

import typer

import ortgdn
from ortgdn.cli import options
from ortgdn.cli.source import model_folder


def command(
    source: options.Source,
    system: options.System = None,
    image: options.Images = None,
    video: options.Videos = None,
    max_pixels: options.MaxPixels = None,
    think: options.Think = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest reply.", show_default="until it stops")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy.", show_default="the model's")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="Sample among this many tokens.", show_default="the model's")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(help="Sample within this much probability.", show_default="the model's"),
    ] = None,
    min_p: options.MinP = None,
    presence_penalty: options.PresencePenalty = None,
    repetition_penalty: options.RepetitionPenalty = None,
    seed: options.Seed = None,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    fixed_drafts: options.FixedDrafts = False,
    prefill_chunk: options.PrefillChunk = None,
    kv_tokens: options.KvTokens = None,
    device: options.DeviceName = None,
    threads: options.Threads = None,
) -> None:
    """Talk with a model in the terminal."""
    from ortgdn.chat.conversation import Conversation
    from ortgdn.cli.terminal import talk

    settings = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "presence_penalty": presence_penalty,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }
    given = {name: value for name, value in settings.items() if value is not None}
    with model_folder(source, device) as folder:
        engine = ortgdn.Engine(
            folder,
            device=device,
            draft=draft,
            draft_tokens=draft_tokens,
            fixed_drafts=fixed_drafts,
            lanes=1,
            prefill_chunk=prefill_chunk,
            threads=threads,
            kv_tokens=kv_tokens,
            max_pixels=max_pixels,
        )
        conversation = Conversation(engine, system, think, given)
    for kind, sources in (("image", image), ("video", video)):
        for each in sources or ():
            conversation.attach(kind, each)
    talk(conversation)
