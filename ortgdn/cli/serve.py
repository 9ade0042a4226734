"""`ortgdn serve`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import ortgdn
from ortgdn.cli import options
from ortgdn.cli.output import remark
from ortgdn.cli.source import model_folder
from ortgdn.serve.defaults import DRAIN_SECONDS, KEY_VARIABLE, QUEUE, STORE_BYTES


def command(
    source: options.Source,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any that is free.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar=KEY_VARIABLE, help="What clients must present.")
    ] = None,
    model_name: Annotated[
        str | None, typer.Option(help="The name that clients must ask for.", show_default="any")
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        typer.Option(
            help="An origin whose pages may use the server; repeatable.", show_default="none"
        ),
    ] = None,
    think: Annotated[
        bool | None, typer.Option(help="Ask for reasoning, or for none, unless a request says.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, typer.Option(help="The template's variables, as JSON, unless a request says.")
    ] = None,
    lanes: Annotated[
        int | None,
        typer.Option(help="The most requests that run at once.", show_default="by free memory"),
    ] = None,
    queue: Annotated[int, typer.Option(min=0, help="The most that wait for a lane.")] = QUEUE,
    max_body_bytes: Annotated[
        int | None,
        typer.Option(min=1, help="The largest request.", show_default="4 MiB, or 64 with images"),
    ] = None,
    media_dir: Annotated[
        Path | None,
        typer.Option(
            help="A folder whose images and videos clients may name.", show_default="none"
        ),
    ] = None,
    media_host: Annotated[
        list[str] | None,
        typer.Option(help="A host to fetch them from; repeatable.", show_default="none"),
    ] = None,
    max_pixels: options.MaxPixels = None,
    store_bytes: Annotated[
        int, typer.Option(min=0, help="Room for the responses that later ones continue.")
    ] = STORE_BYTES,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long requests may go on after SIGTERM.")
    ] = DRAIN_SECONDS,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    fixed_drafts: options.FixedDrafts = False,
    prefill_chunk: options.PrefillChunk = None,
    kv_tokens: options.KvTokens = None,
    state_slots: Annotated[
        int | None, typer.Option(help="Recurrent states to keep.", show_default="by free memory")
    ] = None,
    prefix_cache: Annotated[bool, typer.Option(help="Reuse the starts of prompts.")] = True,
    device: options.DeviceName = None,
    threads: options.Threads = None,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    try:
        from ortgdn.serve import app, server
    except ModuleNotFoundError as error:
        raise ortgdn.OrtgdnError(
            f"serving needs {error.name}: install the extra, with `pip install '.[serve]'`"
        ) from error
    variables = _template_variables(chat_template_kwargs, think)
    server.listen(host, port).close()  # a port in use should not cost the time of loading
    with model_folder(source, device) as folder:
        engine = ortgdn.Engine(
            folder,
            device=device,
            draft=draft,
            draft_tokens=draft_tokens,
            fixed_drafts=fixed_drafts,
            lanes=lanes,
            prefill_chunk=prefill_chunk,
            threads=threads,
            kv_tokens=kv_tokens,
            state_slots=state_slots,
            prefix_cache=prefix_cache,
            max_pixels=max_pixels,
        )
        application = app.create_app(
            engine,
            model_name=model_name,
            api_key=api_key,
            queue=queue,
            max_body_bytes=max_body_bytes,
            store_bytes=store_bytes,
            cors_origins=cors_origin or (),
            chat_template_kwargs=variables,
            media_dir=media_dir,
            media_hosts=media_host or (),
        )
    server.tune_interpreter()
    with server.listen(host, port) as listener:
        limits = engine.scheduler.limits
        line = (
            f"serving {application.state.name} at {server.url_of(listener)}/v1 on {engine.device}: "
            f"a context of {engine.context_length:,} tokens, {engine.lanes} lanes, "
            f"a queue of {queue}, "
            f"a KV cache of {limits.blocks * limits.block_size:,} tokens and {limits.slots} states"
        )
        remark(line)
        server.run(application, listener, drain_seconds)


def _template_variables(text: str | None, think: bool | None) -> dict[str, Any]:
    try:
        variables = json.loads("{}" if text is None else text)
    except ValueError:
        variables = None
    if not isinstance(variables, dict):
        raise ortgdn.OrtgdnError(
            """--chat-template-kwargs must be a JSON object, such as '{"enable_thinking": false}'"""
        )
    return variables | ({} if think is None else {"enable_thinking": think})
