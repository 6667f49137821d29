"""The table of `viceroy ps`."""

import dataclasses
from typing import Any

from viceroy._debugger.session import server as host
from viceroy._debugger.session.results import Stop
from viceroy._runtime.core import services, targets
from viceroy._views import Report
from viceroy.top._monitor import read_states

_CONTROLLER_TIMEOUT = 5.0


@dataclasses.dataclass
class Row:
    mesh: str
    rank: int
    coordinates: dict[str, int]
    host: str
    pid: int | None
    #: A key of `viceroy._views.states.STATES`.
    state: str
    detail: str


@dataclasses.dataclass(repr=False)
class Listing(Report):
    rows: list[Row]
    #: False if the controller did not say which actors are paused.
    complete: bool

    def __str__(self) -> str:
        cells = [["MESH", "RANK", "AT", "HOST", "PID", "STATE", ""]]
        for row in self.rows:
            at = ",".join(f"{label}={index}" for label, index in row.coordinates.items())
            cells.append(
                [row.mesh, str(row.rank), at, row.host, str(row.pid or ""), row.state, row.detail]
            )
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        if not self.complete:
            lines.append("The controller does not answer, so paused actors show as running.")
        return "\n".join(lines) if self.rows else "No mesh is running."

    def to_json(self) -> list[dict[str, Any]]:
        return [dataclasses.asdict(row) for row in self.rows]


def _ask_controller(method: str, *args: Any) -> Any:
    """None if it is silent, as when it holds its GIL."""
    try:
        return services.ask_controller(host.call, method, *args).get(_CONTROLLER_TIMEOUT)
    except TimeoutError:
        return None


def actors() -> Listing:
    """Every actor, and the procs of a mesh that has none."""
    meshes = targets.actor_meshes()
    in_use = {mesh.proc_mesh_id for mesh in meshes}
    meshes += [mesh for mesh in targets.proc_meshes() if mesh.id not in in_use]
    stops = _ask_controller("stops")
    paused = {
        (stop["mesh"], stop["rank"]): Stop(**stop) for stop in stops or () if stop["thread"] >= 0
    }
    everyone = [(mesh.id, rank) for mesh in meshes for rank in mesh.ranks]
    ended = stops is not None and _ask_controller("ended", everyone) or {}
    rows = []
    by_id = {str(mesh.id): mesh for mesh in meshes}
    for each in read_states(by_id, set(paused)):
        mesh, detail = by_id[each.mesh], each.detail or each.endpoint
        if stop := paused.get((mesh.id, each.rank)):
            detail = f"{stop.place} ({stop.cause})"
        elif each.state != "dead" and (why := ended.get((mesh.id, each.rank))):
            detail = "its actor has ended: " + why.partition("\n")[0]
        place = mesh.coordinates(each.rank)
        rows.append(Row(mesh.name, each.rank, place, each.host, each.pid, each.state, detail))
    return Listing(rows, stops is not None)
