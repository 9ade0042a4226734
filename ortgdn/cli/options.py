"""The arguments of the commands that generate text."""

from pathlib import Path
from typing import Annotated

import typer

from ortgdn.runtime import Device

Folder = Annotated[Path, typer.Argument(help="A folder from `ortgdn export` or onnxruntime-genai.")]
Source = Annotated[
    str,
    typer.Argument(
        help="A folder from `ortgdn export` or onnxruntime-genai. Or a checkpoint or a Hugging "
        "Face id, which is exported once into your cache."
    ),
]
DeviceName = Annotated[
    Device | None, typer.Option("--device", help="Where to run.", show_default="as exported")
]
Threads = Annotated[int | None, typer.Option(help="CPU threads.", show_default="all")]
Draft = Annotated[
    str | None,
    typer.Option(help="`mtp`, `dflash`, `ngram`, or the folder of a smaller exported model."),
]
DraftTokens = Annotated[
    int | None,
    typer.Option(help="The most tokens to draft a step.", show_default="as exported, or 7"),
]
FixedDrafts = Annotated[
    bool, typer.Option("--fixed-drafts", help="Always draft that many, whether or not it pays.")
]
PrefillChunk = Annotated[
    int | None, typer.Option(help="Prompt tokens a step.", show_default="512, or 4096 on CUDA")
]
MaxPixels = Annotated[
    int | None, typer.Option(help="A larger image is scaled down to this.", show_default="2097152")
]
Images = Annotated[
    list[str] | None, typer.Option(help="An image to show the model: a file or a URL; repeatable.")
]
Videos = Annotated[list[str] | None, typer.Option(help="The same for a video.")]
KvTokens = Annotated[
    int | None, typer.Option(help="Room in the KV cache.", show_default="by free memory")
]
System = Annotated[str | None, typer.Option(help="A system message for the chat.")]
Think = Annotated[
    bool | None, typer.Option(help="Ask the chat template for reasoning, or for none.")
]
MinP = Annotated[float | None, typer.Option(help="Drop tokens below this share of the likeliest.")]
PresencePenalty = Annotated[float | None, typer.Option(help="Lowers tokens that the reply holds.")]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Divides the logits of earlier tokens.")
]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
