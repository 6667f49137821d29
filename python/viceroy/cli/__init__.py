"""The `viceroy` command. Each public module here is the subcommand of its name: it defines
`command`, a Typer function, and may define `SETTINGS`, that command's context settings."""

import importlib
import pkgutil
import sys
from typing import Annotated

import typer

import viceroy


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"viceroy {viceroy.__version__}")
        raise typer.Exit


def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run, inspect and debug programs on meshes of processes."""


def main() -> None:
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, name="viceroy"
    )
    app.callback()(_before_any_command)
    modules = {
        found.name.rstrip("_").replace("_", "-"): found.name
        for found in pkgutil.iter_modules(__path__)
        if not found.name.startswith("_")
    }
    # Importing only the command that was asked for keeps start-up short.
    for name in [word for word in sys.argv[1:2] if word in modules] or sorted(modules):
        module = importlib.import_module(f"{__name__}.{modules[name]}")
        app.command(name, context_settings=getattr(module, "SETTINGS", None))(module.command)
    app(prog_name="viceroy")
