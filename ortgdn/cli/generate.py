"""`ortgdn generate`."""

from pathlib import Path
from typing import Annotated

import typer

import ortgdn
from ortgdn.cli.output import JsonFlag, err, plain, print_json
from ortgdn.runtime import Device


def command(
    folder: Annotated[Path, typer.Argument(help="A folder from `ortgdn export`.")],
    prompt: Annotated[list[str], typer.Option(help="Text to answer; repeat it for several lanes.")],
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens for each prompt.")] = 256,
    draft: Annotated[
        str | None, typer.Option(help="`ngram`, or the folder of a smaller exported model.")
    ] = None,
    draft_tokens: Annotated[
        int | None, typer.Option(help="Tokens to draft a step.", show_default="as exported")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample among this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample within this much probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop_token: Annotated[
        list[int] | None, typer.Option(help="A further token id that ends a text; repeatable.")
    ] = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past the model's own stop tokens.")
    ] = False,
    chat: Annotated[
        bool | None,
        typer.Option(
            "--chat/--raw", help="Apply the chat template.", show_default="if there is one"
        ),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message for the chat.")] = None,
    think: Annotated[
        bool | None, typer.Option(help="Ask the chat template for reasoning, or for none.")
    ] = None,
    lanes: Annotated[int, typer.Option(help="The most prompts that run at once.")] = 8,
    prefill_chunk: Annotated[
        int | None, typer.Option(help="Prompt tokens a run.", show_default="512, or 4096 on CUDA")
    ] = None,
    device: Annotated[
        Device | None, typer.Option(help="Where to run.", show_default="as exported")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="CPU threads.", show_default="all")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Generate text from an exported model."""
    generator = ortgdn.Generator(
        folder,
        device=device,
        draft=draft,
        draft_tokens=draft_tokens,
        lanes=lanes,
        prefill_chunk=prefill_chunk,
        threads=threads,
    )
    if chat is None:
        chat = generator.tokenizer.template is not None or system is not None or think is not None
    elif not chat and (system is not None or think is not None):
        raise ortgdn.OrtgdnError("--system and --think need the chat template: drop --raw")
    texts = prompt
    if chat:
        opening = [] if system is None else [{"role": "system", "content": system}]
        variables = {} if think is None else {"enable_thinking": think}
        texts = [
            generator.tokenizer.render([*opening, {"role": "user", "content": text}], **variables)
            for text in prompt
        ]
    streaming = len(prompt) == 1 and not as_json
    generation = generator.generate(
        texts,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop_tokens=[*(stop_token or []), *(() if ignore_eos else generator.stop_tokens)],
        on_text=(lambda _, text: _show(text)) if streaming else None,
    )
    for result, typed in zip(generation.results, prompt, strict=True):
        result.prompt = typed
    if as_json:
        print_json(generation)
        return
    for number, result in enumerate(generation.results, 1):
        _show("\n" if streaming else f"--- {number}: {result.prompt!r:.70}\n{result.text}\n")
    accepted = f", {generation.mean_accepted_length:.2f} tokens a step" if draft else ""
    err.print(
        f"{generation.tokens_per_second:.1f} tokens/s, first after "
        f"{generation.time_to_first_token * 1e3:.0f} ms, "
        f"{generation.target_calls} target calls{accepted}",
        soft_wrap=True,
    )


def _show(text: str) -> None:
    print("\t".join(map(plain, text.split("\t"))), end="", flush=True)
