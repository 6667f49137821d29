"""From stacks as C++ has merged them to a report."""

import dataclasses
from typing import Any

from viceroy import _views
from viceroy._reports.frames import Frame, Sources
from viceroy.stacks._report import Group, Stacks

Json = dict[str, Any]


def ranks_in(runs: list[int]) -> list[int]:
    return [rank for run in zip(runs[::2], runs[1::2], strict=True) for rank in range(*run)]


class Part:
    """One mesh's merged stacks."""

    def __init__(self, name: str, merged: Json, sources: Sources, spare: bool = False) -> None:
        self.name = name
        self.spare = spare
        """Whether these are procs that were not asked for, beside actors that are at work."""
        self.merged = merged
        self.sources = sources
        self._frames = [sources.frame(**frame) for _, frame in merged["nodes"]]

    def group(self, entry: Json) -> Group:
        frames: list[Frame] = []
        node = entry["node"]
        while node >= 0:
            frames.append(self._frames[node])
            node = self.merged["nodes"][node][0]
        frames.reverse()

        variables: dict[int, dict[str, dict[int, str]]] = {}
        for depth, name, value, runs in entry["locals"]:
            values = variables.setdefault(depth, {}).setdefault(name, {})
            values.update(dict.fromkeys(ranks_in(runs), value))
        for depth, found in variables.items():
            frames[depth] = dataclasses.replace(frames[depth], locals=found)

        ranks, running = ranks_in(entry["ranks"]), ranks_in(entry["running"])
        state = "running" if 2 * len(running) > len(ranks) else entry["state"]
        count = 1 + max((more for _, more in entry["repeats"]), default=0)
        return Group(self.name, ranks, state, frames, running, entry["kind"], entry["name"], count)

    def notes(self) -> list[str]:
        return [
            f"{_views.name_in(self.name, ranks_in(runs))}: {note}."
            for note, runs in self.merged["notes"].items()
        ]


def report_of(parts: list[Part]) -> Stacks:
    report = Stacks([], [], [])
    for part in parts:
        groups = [(entry["lead"], part.group(entry)) for entry in part.merged["groups"]]
        if part.spare and [(lead, g.state, g.frames) for lead, g in groups] == [
            (True, "waiting", [])
        ]:
            report.notes.append(f"Idle: {part.name} {_views.name_ranks(groups[0][1].ranks)}.")
            continue
        for lead, group in groups:
            (report.groups if lead else report.others).append(group)
        report.notes += part.notes()
    for found in (report.groups, report.others):
        found.sort(key=_suspicion)
    return report


def _suspicion(group: Group) -> tuple[int, bool, int, str]:
    """Of groups of one size, those in trouble come before those that may be their victims."""
    return len(group.ranks), group.state in ("running", "waiting"), group.ranks[0], group.name
