"""`ortgdn generate`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ortgdn
from ortgdn.cli import options
from ortgdn.cli.output import JsonFlag, print_json, printable, remark
from ortgdn.cli.source import model_folder
from ortgdn.engine.request_options import NEW_TOKENS

if TYPE_CHECKING:
    from ortgdn.generator import Generation, Generator

_STDIN = Path("-")


def command(
    source: options.Source,
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="Text to answer; repeat it for several lanes.", show_default="stdin"),
    ] = None,
    prompt_file: Annotated[
        list[Path] | None, typer.Option(help="A UTF-8 file that holds one prompt, or - for stdin.")
    ] = None,
    image: options.Images = None,
    video: options.Videos = None,
    max_pixels: options.MaxPixels = None,
    max_new_tokens: Annotated[
        int, typer.Option(help="The most tokens for each prompt.")
    ] = NEW_TOKENS,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = None,
    fixed_drafts: options.FixedDrafts = False,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample among this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample within this much probability.")] = 1.0,
    min_p: options.MinP = 0.0,
    presence_penalty: options.PresencePenalty = 0.0,
    frequency_penalty: Annotated[float, typer.Option(help="The same, for each occurrence.")] = 0.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    seed: options.Seed = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="End before this text; repeatable.")
    ] = None,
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
    system: options.System = None,
    think: options.Think = None,
    lanes: Annotated[int, typer.Option(help="The most prompts that run at once.")] = 8,
    prefill_chunk: options.PrefillChunk = None,
    kv_tokens: options.KvTokens = None,
    device: options.DeviceName = None,
    threads: options.Threads = None,
    as_json: JsonFlag = False,
) -> None:
    """Generate text from a model."""
    prompt = [*(prompt or []), *map(_read_prompt, prompt_file or [])]
    if not prompt and sys.stdin.isatty():
        raise ortgdn.OrtgdnError(
            "there is no prompt: give --prompt or --prompt-file, or pipe one in"
        )
    prompt = prompt or [_read_prompt(_STDIN)]
    with model_folder(source, device) as folder:
        generator = ortgdn.Generator(
            folder,
            device=device,
            draft=draft,
            draft_tokens=draft_tokens,
            fixed_drafts=fixed_drafts,
            kv_tokens=kv_tokens,
            lanes=lanes,
            prefill_chunk=prefill_chunk,
            threads=threads,
            max_pixels=max_pixels,
        )
    if chat is None:
        chat = generator.tokenizer.template is not None or system is not None or think is not None
    elif not chat and (system is not None or think is not None):
        raise ortgdn.OrtgdnError("--system and --think need the chat template: drop --raw")
    streaming = len(prompt) == 1 and not as_json
    media = ["image"] * len(image or ()) + ["video"] * len(video or ())
    generation = generator.generate(
        _as_chats(generator, prompt, media, system, think) if chat else prompt,
        images=generator.engine.sight.given("image", image or ()),
        videos=generator.engine.sight.given("video", video or ()),
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        repetition_penalty=repetition_penalty,
        stop=stop,
        seed=seed,
        stop_tokens=[*(stop_token or []), *(() if ignore_eos else generator.stop_tokens)],
        on_text=(lambda _, text: _show(text)) if streaming else None,
    )
    for result, typed in zip(generation.results, prompt, strict=True):
        result.prompt = typed
    if as_json:
        print_json(generation)
    else:
        _print_text(generation, streaming=streaming, drafted=draft is not None)
    for number, result in enumerate(generation.results, 1):
        which = "the text" if len(prompt) == 1 else f"text {number}"
        if result.finish_reason == "length" and not as_json:
            full = len(result.tokens) < max_new_tokens
            limit = (
                f"the context length of {generator.context_length}"
                if full
                else f"--max-new-tokens {max_new_tokens}"
            )
            remark(f"note: {which} was cut at {limit}")
        elif result.error:
            raise ortgdn.OrtgdnError(f"{which} failed: {result.error}")


def _as_chats(
    generator: "Generator",
    texts: list[str],
    media: list[str],
    system: str | None,
    think: bool | None,
) -> list[list[int]]:
    """The tokens of each text as a user's message, in which a control token stays plain text.
    It starts with a placeholder for each kind in `media`."""
    from ortgdn.chat.content import concatenated
    from ortgdn.chat.prompt import Prompter

    prompter = Prompter(generator.tokenizer, generator.context_length)
    opening: list[dict[str, Any]] = (
        [] if system is None else [{"role": "system", "content": system}]
    )
    variables = {} if think is None else {"enable_thinking": think}
    shown = [{"type": kind} for kind in media]
    chats = ([*opening, {"role": "user", "content": concatenated([shown, text])}] for text in texts)
    return [prompter.chat(messages, variables).tokens for messages in chats]


def _read_prompt(file: Path) -> str:
    data = sys.stdin.buffer.read() if file == _STDIN else file.read_bytes()
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        name = "the standard input" if file == _STDIN else file
        raise ortgdn.OrtgdnError(
            f"{name} is not UTF-8 ({error.reason}): save it as that"
        ) from error


def _print_text(generation: "Generation", *, streaming: bool, drafted: bool) -> None:
    for number, result in enumerate(generation.results, 1):
        _show("\n" if streaming else f"--- {number}: {result.prompt!r:.70}\n{result.text}\n")
    accepted = f", {generation.mean_accepted_length:.2f} tokens a step" if drafted else ""
    remark(
        f"{generation.tokens_per_second:.1f} tokens/s, first after "
        f"{generation.time_to_first_token * 1e3:.0f} ms, "
        f"{generation.target_calls} target calls{accepted}"
    )


def _show(text: str) -> None:
    print(printable(text), end="", flush=True)
