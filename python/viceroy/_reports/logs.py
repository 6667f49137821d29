"""What ranks have printed, for `%logs` and `viceroy logs`."""

import collections
import heapq
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from viceroy import _views
from viceroy._debugger import ranks as rank_syntax
from viceroy._runtime.core import connection, output, services
from viceroy._runtime.core.targets import Target


@dataclass(frozen=True)
class Line:
    mesh: str
    ranks: list[int]
    stream: str
    text: str


@dataclass(repr=False)
class Logs(_views.Report):
    lines: list[Line]

    def __str__(self) -> str:
        several = len({line.mesh for line in self.lines}) > 1
        shown = (
            f"[{f'{line.mesh} ' if several else ''}{_views.name_ranks(line.ranks)}] {line.text}"
            for line in self.lines
        )
        return "\n".join(shown) or "No output matches."

    def to_json(self) -> Any:
        return {"lines": [vars(line) for line in self.lines]}


def check_options(pattern: str | None, tail: int) -> re.Pattern[str]:
    try:
        wanted = re.compile(pattern or "")
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    if tail < 1:
        raise ValueError(f"--tail takes a number of lines from 1, not {tail}")
    return wanted


def read(target: str, namespace: Mapping[str, Any], pattern: str | None, tail: int) -> Logs:
    """The last `tail` lines of each mesh that match, with equal lines of different ranks folded.

    Output belongs to procs, so that of an actor mesh is all that its procs printed."""
    wanted = check_options(pattern, tail)
    name, ranks = rank_syntax.split_target(target)
    # Not the live meshes alone: the output of one that has crashed and been stopped matters most.
    logged: list[Target] = _in_controller(_logged_meshes)
    try:
        meshes = rank_syntax.parse_target(target, namespace) if name else logged
    except LookupError:
        meshes = [rank_syntax.select(mesh, ranks) for mesh in logged if mesh.name == name][-1:]
        if not meshes:
            raise
    if not name:
        meshes = rank_syntax.select_in_each(meshes, ranks)
    return Logs([line for mesh in meshes for line in _in_controller(_lines, mesh, wanted, tail)])


def of_mesh(mesh: Target, tail: int) -> list[Line]:
    lines: list[Line] = _in_controller(_lines, mesh, check_options(None, tail), tail)
    return lines


def _in_controller(function: Any, *args: Any) -> Any:
    if connection.current().role == "controller":
        return function(*args)
    return services.ask_controller(function, *args, lane="logs").get(60)


def _logged_meshes() -> list[Target]:
    return list(output.logged_meshes.values())


def _lines(mesh: Target, wanted: re.Pattern[str], tail: int) -> list[Line]:
    output.flush()
    procs = [mesh.proc_rank(rank) for rank in mesh.ranks]
    folded = connection.current().node.read_logs(mesh.proc_mesh_id, procs, True)
    texts = [(writers, stream, data.decode(errors="replace")) for writers, stream, data in folded]
    return last_lines(mesh, texts, wanted, tail)


def last_lines(
    mesh: Target, folded: list[tuple[list[int], int, str]], wanted: re.Pattern[str], tail: int
) -> list[Line]:
    """`folded` has each line's procs, its descriptor or else 0, and its text. Lines that differ
    come rank by rank there, so its end alone would be all of the last rank. Each gets its share."""
    later = collections.Counter[int]()  # How many lines each proc has printed since.
    ages: dict[int, int] = {}
    for index, (writers, _, text) in reversed(list(enumerate(folded))):
        # A line that ends in a carriage return is a progress bar that has since been redrawn.
        if not text.endswith("\r") and wanted.search(text):
            ages[index] = later[writers[-1]]
            later.update(writers)
    lines: list[Line] = []
    for index in sorted(heapq.nsmallest(tail, ages, key=ages.__getitem__)):
        writers, stream, text = folded[index]
        ranks = [mesh.rank_of(proc) or 0 for proc in writers]
        name = ("unknown", "stdout", "stderr")[stream]
        lines.append(Line(mesh.name, ranks, name, text.rstrip("\r\n")))
    return lines
