"""`ortgdn eval`."""

from pathlib import Path
from typing import Annotated

import typer

from ortgdn.cli.output import JsonFlag, print_json, say
from ortgdn.cli.progress import tokens_bar
from ortgdn.evaluate.score import DEFAULT_CONTEXT, evaluate
from ortgdn.runtime import Device


def command(
    folder: Annotated[Path, typer.Argument(help="An exported model.")],
    text: Annotated[Path, typer.Option(help="The UTF-8 file to predict.")],
    against: Annotated[
        Path | None, typer.Option(help="Another export of the model, such as an unquantised one.")
    ] = None,
    context: Annotated[
        int, typer.Option(help="The tokens in each window of the text.")
    ] = DEFAULT_CONTEXT,
    device: Annotated[
        Device | None,
        typer.Option(help="Where another builder's model runs.", show_default="cuda if usable"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure a model's perplexity on a text, and what it loses against another."""
    with tokens_bar() as progress:
        result = evaluate(folder, text, against, context=context, device=device, progress=progress)
    if as_json:
        print_json(result)
        return
    lines = [f"Perplexity {result.perplexity:.4f} on {result.tokens:,} tokens."]
    if result.kl is not None:
        lines.append(
            f"Against the reference (perplexity {result.reference_perplexity:.4f}): "
            f"KL divergence {result.kl:.5f}, the same top token at {result.top1:.1%}."
        )
    say("\n".join(lines))
