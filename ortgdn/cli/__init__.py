"""The `ortgdn` command. Each subcommand is the function `command` of one module here."""

import gc
import io
import os
import signal
import sys
from typing import Annotated, Any

import onnxruntime as ort
import typer
from typer.core import TyperCommand, TyperGroup

import ortgdn
from ortgdn.cli import (
    bench,
    chat,
    demo,
    eval,
    export,
    fuse,
    generate,
    inspect,
    relink,
    serve,
    verify,
)
from ortgdn.cli.output import remark, say
from ortgdn.installation import runtime_clash


class _PlainFlags:
    """Typer's help would show `<bool>` after a flag, as if it took a value."""

    def get_params(self, ctx: Any) -> Any:
        params = super().get_params(ctx)  # type: ignore[misc]
        for param in params:
            if getattr(param, "is_flag", False):
                param.metavar = ""
        return params


class _Group(_PlainFlags, TyperGroup): ...


class _Command(_PlainFlags, TyperCommand): ...


app = typer.Typer(
    cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for module in (demo, export, fuse, relink, inspect, verify, generate, chat, serve, eval, bench):
    app.command(module.__name__.rpartition(".")[2], cls=_Command)(module.command)


def _print_version(wanted: bool) -> None:
    if not wanted:
        return
    info = ortgdn.build_info()
    cuda = " ".join(info.cuda_architectures) or "not built"
    if info.cuda_architectures and info.cuda_problem:
        cuda += f" ({info.cuda_problem})"
    lines = [
        f"ortgdn {ortgdn.__version__}",
        f"CPU kernels: {info.cpu_path}",
        f"CUDA kernels: {cuda}",
        f"ONNX Runtime {ort.__version__}",
    ]
    say("\n".join(lines))
    raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Describe this installation."),
    ] = False,
) -> None:
    """Run Qwen hybrid models fast on ONNX Runtime."""


def main() -> None:
    gc.freeze()  # the collector would go through every imported module again, and at exit
    if sys.platform == "win32":
        hangup = signal.SIGBREAK
        for stream in () if "PYTHONIOENCODING" in os.environ else (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # a pipe or a file would get the code page
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
    else:
        hangup = signal.SIGHUP
    for number in (signal.SIGTERM, hangup):  # clear up as after Ctrl-C, unless under nohup
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes any script
    if clash := runtime_clash():
        remark(f"warning: {clash}")
    try:
        app(windows_expand_args=False)  # it would expand `*`, `~` and `$name` in a prompt
    except (ortgdn.OrtgdnError, OSError) as error:
        remark(f"error: {error}")
        sys.exit(1)
