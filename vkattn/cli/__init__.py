"""The `vkattn` command."""

import sys
from typing import Annotated

import typer

from vkattn import __version__
from vkattn.cli.bench import run_benchmark
from vkattn.cli.check import check_kernels
from vkattn.cli.compile import compile_shaders
from vkattn.cli.devices import list_devices
from vkattn.cli.generate import generate_text
from vkattn.cli.run import run_attention
from vkattn.errors import VkattnError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command("bench")(run_benchmark)
app.command("check")(check_kernels)
app.command("compile")(compile_shaders)
app.command("devices")(list_devices)
app.command("generate")(generate_text)
app.command("run")(run_attention)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"vkattn {__version__}")
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Attention for any Vulkan GPU."""


def main() -> None:
    try:
        app(prog_name="vkattn")
    except VkattnError as error:
        sys.exit(f"error: {error}")
