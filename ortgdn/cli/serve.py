"""`ortgdn serve`."""

from typing import Annotated

import typer

import ortgdn
from ortgdn.cli import engine_options as options
from ortgdn.cli.output import err, plain


def command(
    folder: options.Folder,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any that is free.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="ORTGDN_API_KEY", help="What clients must present.")
    ] = None,
    model_name: Annotated[
        str | None, typer.Option(help="The name that clients must ask for.", show_default="any")
    ] = None,
    lanes: Annotated[int, typer.Option(help="The most requests that run at once.")] = 32,
    queue: Annotated[int, typer.Option(min=0, help="The most that wait for a lane.")] = 256,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request.")] = 4 * 2**20,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long requests may go on after SIGTERM.")
    ] = 60,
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
    """Serve a model through OpenAI's API."""
    try:
        from ortgdn.serve import app, server
    except ModuleNotFoundError as error:
        raise ortgdn.OrtgdnError(
            f"serving needs {error.name}: install the extra, with `pip install '.[serve]'`"
        ) from error
    server.listen(host, port).close()  # a port in use should not cost the time of loading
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
    )
    application = app.create_app(
        engine, model_name=model_name, api_key=api_key, queue=queue, max_body_bytes=max_body_bytes
    )
    server.tune_interpreter()
    with server.listen(host, port) as listener:
        err.print(f"serving {plain(str(folder))} at {server.url_of(listener)}/v1", soft_wrap=True)
        server.run(application, listener, drain_seconds)
