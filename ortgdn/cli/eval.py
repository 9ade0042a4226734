"""`ortgdn eval`."""

from pathlib import Path
from typing import Annotated

import typer
from rich import progress

from ortgdn.cli.output import JsonFlag, err, out, print_json
from ortgdn.runtime import Device


def command(
    folder: Annotated[Path, typer.Argument(help="An exported model.")],
    text: Annotated[Path, typer.Option(help="The UTF-8 file to predict.")],
    against: Annotated[
        Path | None, typer.Option(help="Another export of the model, such as an unquantised one.")
    ] = None,
    context: Annotated[int, typer.Option(help="The tokens in each window of the text.")] = 2048,
    device: Annotated[
        Device | None,
        typer.Option(help="Where another builder's model runs.", show_default="cuda if usable"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure a model's perplexity on a text, and what it loses against another."""
    from ortgdn.evaluate import evaluate

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    bar = progress.Progress(*columns, console=err, transient=True, disable=not err.is_terminal)
    task = bar.add_task("Scoring tokens", total=None)
    with bar:
        result = evaluate(
            folder,
            text,
            against,
            context=context,
            device=device,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    if as_json:
        print_json(result)
        return
    lines = [f"Perplexity {result.perplexity:.4f} on {result.tokens:,} tokens."]
    if result.kl is not None:
        lines.append(
            f"Against the reference (perplexity {result.reference_perplexity:.4f}): "
            f"KL divergence {result.kl:.5f}, the same top token at {result.top1:.1%}."
        )
    out.print("\n".join(lines), soft_wrap=True)
