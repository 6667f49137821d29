import json
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Annotated

import typer

from viceroy import _provenance
from viceroy._runtime.machine import folders
from viceroy.cli._reporting import refusals


def command(
    editor: Annotated[
        str, typer.Argument(help="The editor's command, such as code-server or cursor.")
    ] = "code",
) -> None:
    """Install Viceroy's extension in VS Code. With Remote SSH, run it in VS Code's terminal."""
    with refusals():
        package = _pack()
        try:
            done = subprocess.run([editor, "--install-extension", package, "--force"])
        except FileNotFoundError:
            raise ValueError(
                f"there is no command {shlex.quote(editor)}. Name your editor's, or choose "
                f'"Extensions: Install from VSIX" there, with {package}'
            ) from None
    raise typer.Exit(done.returncode)


def _pack() -> Path:
    """It names this interpreter, since an editor seldom starts in the user's environment."""
    bundle = Path(_provenance.PACKAGE, "_dap", "extension")
    if not bundle.is_dir():
        raise ValueError("this Viceroy was built without npm, so it has no extension")
    package = folders.cache() / "viceroy.vsix"
    package.parent.mkdir(0o700, parents=True, exist_ok=True)
    with zipfile.ZipFile(package, "w", strict_timestamps=False) as archive:
        for file in bundle.iterdir():
            archive.write(file, f"extension/{file.name}")
        archive.writestr("extension/installer.json", json.dumps({"python": sys.executable}))
    return package
