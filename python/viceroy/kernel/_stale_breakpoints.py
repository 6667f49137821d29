"""Says so when a breakpoint is in a cell's new text, and a mesh still runs the old one."""

import ast
import sys
from typing import Any

from viceroy._runtime.code import sources
from viceroy._runtime.core import connection, services, targets
from viceroy._runtime.core.targets import Target

_SECONDS_TO_ASK = 2.0


def definitions(text: str) -> dict[str, range]:
    """The lines of each class and function at the top level of a cell."""
    try:
        body = ast.parse(text).body
    except (SyntaxError, ValueError):
        return {}
    kinds = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    return {
        node.name: range(node.lineno, (node.end_lineno or node.lineno) + 1)
        for node in body
        if isinstance(node, kinds)
    }


class StaleBreakpoints:
    """Looks before each cell, since JupyterLab has no place for a breakpoint's message."""

    def __init__(self) -> None:
        self._checked: set[tuple[int, int]] = set()  # Breakpoints and meshes.

    def check(self, cell: Any) -> None:
        if connection.active() is None or connection.current().role != "controller":
            return
        from viceroy._debugger.session import server

        points = [point for point in server.get().breakpoints() if point["file"]]
        if not points or sources.cell_file is None:
            return
        cells, running = sources.known(), sources.cell_file(cell.raw_cell)
        # An editor leaves breakpoints behind in a cell's earlier texts. The latest one counts.
        latest = {
            name: point
            for point in points
            for name, lines in definitions(cells.get(point["file"], "")).items()
            if point["line"] in lines
        }
        due = {name: point for name, point in latest.items() if point["file"] != running}
        # Running the edited cell looks like the cure. If no mesh comes of it, that is said again.
        again = {point["id"] for point in latest.values() if point["file"] == running}
        self._checked = {each for each in self._checked if each[0] not in again}
        for mesh in {mesh.name: mesh for mesh in targets.actor_meshes()}.values():
            new = {k: v for k, v in due.items() if (v["id"], mesh.id) not in self._checked}
            self._checked.update((point["id"], mesh.id) for point in new.values())
            held = _cells_on(mesh) if new else {}
            for name, point in new.items():
                earlier = [file for file, text in held.items() if name in definitions(text)]
                if earlier and point["file"] not in held:
                    print(_notice(mesh, name, point["line"], earlier[-1]), file=sys.stderr)


def _cells_on(mesh: Target) -> dict[str, str]:
    """Source travels with code, so a rank knows just the cells whose code it has been sent."""
    first = mesh.select(mesh.ranks[:1])
    answers = services.gather_on(first, sources.known, timeout=_SECONDS_TO_ASK, lane="stacks")
    return next((each for each in answers.values() if isinstance(each, dict)), {})


def _notice(mesh: Target, name: str, line: int, earlier: str) -> str:
    return (
        f"viceroy: the breakpoint at line {line}, in {name}, will not stop {mesh.name}, which runs "
        f"{name} as it was in {sources.label(earlier)}. Run the edited cell and spawn the mesh "
        "again, or name the function with %break."
    )
