"""Executes a notebook on the Viceroy kernel, and prints its headings and output as they come."""

import sys
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient


def text_of(output: Any) -> str:
    if output.output_type == "stream":
        return output.text
    if output.output_type == "error":
        return "\n".join(output.traceback) + "\n"
    if "image/png" in output.data:
        return "(a plot: `./dev lab` shows it)\n"
    return text + "\n" if (text := output.data.get("text/plain")) else ""


def execute(path: Path, **hooks: Any) -> Any:
    """Returns the notebook with its outputs. Raises if a cell fails."""
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(path.parent)}}
    client = NotebookClient(notebook, timeout=240, resources=resources, **hooks)
    return client.execute()


def main() -> None:
    def before(cell: Any, **_: Any) -> None:
        if cell.cell_type == "markdown" and cell.source.startswith("#"):
            print(f"\n{cell.source.splitlines()[0]}\n", flush=True)

    def after(cell: Any, **_: Any) -> None:
        print("".join(map(text_of, cell.outputs)), end="", flush=True)

    execute(Path(sys.argv[1]), on_cell_start=before, on_cell_executed=after)


if __name__ == "__main__":
    main()
