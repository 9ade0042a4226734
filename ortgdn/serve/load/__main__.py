"""The load benchmark's options, and its table."""

import sys
from typing import Annotated

import typer
from rich.table import Table

import ortgdn
from ortgdn.cli import options
from ortgdn.cli.output import JsonFlag, out, plain, print_json
from ortgdn.serve.load.measure import measure


def command(
    folder: options.Folder,
    clients: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Clients at once; repeatable.", show_default="1, 8 and 32"),
    ] = None,
    calls: Annotated[int, typer.Option(min=1, help="Requests of each client in a run.")] = 4,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Before the chat template.")] = 128,
    new_tokens: Annotated[int, typer.Option(min=2, help="A reply's mean length.")] = 256,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each.")] = 3,
    device: options.DeviceName = None,
    threads: options.Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Time streaming clients of the server, and the bare engine on the same requests."""
    counts = clients or [1, 8, 32]
    engine = ortgdn.Engine(folder, device=device, threads=threads, lanes=max(counts))
    rows = sorted(
        measure(engine, counts, calls, prompt_tokens, new_tokens, runs), key=lambda r: r.clients
    )
    if as_json:
        print_json(rows)
        return
    table = Table("clients", "through", "first token, ms", "p95", "ms a token", "tokens/s")
    for row in rows:
        times = f"{row.first_token_ms:.1f}", f"{row.first_token_p95_ms:.1f}", f"{row.token_ms:.2f}"
        table.add_row(str(row.clients), row.through, *times, f"{row.tokens_per_second:.0f}")
    out.print(table)


if __name__ == "__main__":
    try:
        typer.run(command)
    except ortgdn.OrtgdnError as error:
        sys.exit(f"error: {plain(str(error))}")
