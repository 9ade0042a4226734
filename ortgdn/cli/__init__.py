"""The `ortgdn` command. Each subcommand is the function `command` of one module here."""

import io
import signal
import sys
from typing import Annotated

import onnxruntime as ort
import typer

import ortgdn
from ortgdn.cli import bench, chat, demo, eval, export, fuse, generate, inspect, serve, verify
from ortgdn.cli.output import err, out, plain

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("demo")(demo.command)
app.command("export")(export.command)
app.command("fuse")(fuse.command)
app.command("inspect")(inspect.command)
app.command("verify")(verify.command)
app.command("generate")(generate.command)
app.command("chat")(chat.command)
app.command("serve")(serve.command)
app.command("eval")(eval.command)
app.command("bench")(bench.command)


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
    out.print("\n".join(lines), soft_wrap=True)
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
    for number in (signal.SIGTERM, signal.SIGHUP):  # clear up as after Ctrl-C, unless under nohup
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model writes any script
    try:
        app()
    except (ortgdn.OrtgdnError, OSError) as error:
        err.print(f"error: {plain(str(error))}", soft_wrap=True)
        sys.exit(1)
