"""`%%on`"""

import ast
import itertools
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from viceroy.magics._arguments import as_usage_errors

if TYPE_CHECKING:
    from viceroy._runtime.core.targets import Target

_ASKING_FOR_HELP = (["%%on", "--help"], ["%%on", "-h"])
_numbers = itertools.count(1)
_hosts_of_cells: dict[int, "Target"] = {}
"""For each proc mesh, the actors that run its cells."""


def register(shell: Any) -> None:
    def on(line: str, cell: str) -> None:
        """Runs the cell on each rank of a mesh: `%%on trainers`, `%%on procs gpus=0:2`.

        On actors it runs as a message, with the actor as `self`. `rank` is set, variables last
        until the next `%%on` there, and the last expression is shown, with equal values folded."""
        from viceroy._debugger.ranks import parse_target

        with as_usage_errors(LookupError, ValueError):
            meshes = parse_target(line, shell.user_ns)
        if not meshes:
            raise UsageError("no mesh is running")
        label, text = f"Cell In[{shell.execution_count - 1}]", "\n" + cell
        ast.parse(text, label)  # One syntax error here, not one a rank.
        for mesh in meshes:
            _show(_run(_actors_for(mesh), (f"<on {next(_numbers)}>", text, label)))

    def on_without_cell(line: str) -> None:
        raise UsageError("%%on is a cell magic: begin the cell with it, and put the code below")

    shell.input_transformers_cleanup.append(_help_without_cell)
    on_without_cell.__doc__ = on.__doc__
    shell.register_magic_function(on, "cell")
    shell.register_magic_function(on_without_cell, "line", "on")


def _help_without_cell(lines: list[str]) -> list[str]:
    """IPython refuses a cell magic with no body, so the line magic gives the help."""
    return ["%on --help\n"] if "".join(lines).split() in _ASKING_FOR_HELP else lines


def _actors_for(mesh: "Target") -> "Target":
    from viceroy._runtime.core import ownership
    from viceroy.actor import Actor, ProcMesh

    if mesh.kind == "actors":
        return mesh
    known = _hosts_of_cells.get(mesh.id)
    if known is None or known.id not in ownership.owned:
        procs = ProcMesh(mesh.select(range(len(mesh.route.ranks))), mesh.labels, mesh.route.ranks)
        known = _hosts_of_cells[mesh.id] = procs.spawn(f"on_{mesh.name}", Actor)._target
    return known.select(mesh.ranks)


def _run(actors: "Target", arguments: tuple[str, ...]) -> dict[int, str | None]:
    from viceroy._meshes.actor_mesh import ActorMesh
    from viceroy._meshes.endpoint import Endpoint
    from viceroy._meshes.interface import Interface, Method
    from viceroy._runtime.core import remote_cells

    whole: ActorMesh[Any] = ActorMesh(actors, Interface({}, False))
    calls: list[Any] = []
    for route in actors.routes():
        part = whole if actors.selection is None else whole._reshaped(["ranks"], route.ranks)
        calls.append(Endpoint(part, remote_cells.METHOD, Method(None), False).call(*arguments))
    values = (value for call in calls for value in call.get().values())
    return dict(zip(actors.ranks, values, strict=True))


def _show(values: dict[int, str | None]) -> None:
    from viceroy import _views

    groups: dict[str, list[int]] = {}
    for rank, text in values.items():
        if text is not None:
            groups.setdefault(text, []).append(rank)
    for text, ranks in groups.items():
        print(f"[{_views.name_ranks(ranks)}] {text}")
