"""The result of one look at the stacks."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from viceroy import _views
from viceroy._reports.frames import Frame
from viceroy._views.states import STATES
from viceroy.stacks import _layout


@dataclasses.dataclass(frozen=True, repr=False)
class Group:
    """Ranks that have the same stack."""

    mesh: str
    ranks: list[int]
    state: str
    """"running", "waiting", "holding the GIL", "stopped", "dead" or "no answer". Whether a rank
    runs or waits does not split a group, which takes the state of most of its ranks."""
    frames: list[Frame]
    """Outermost first. Empty for ranks that are idle or could not be read."""
    running: list[int] = dataclasses.field(default_factory=list)
    """The ranks that were on a CPU, or ready for one."""
    kind: str = "thread"
    """Or "task" for an asyncio task, or "child" for a thread of a child process."""
    name: str = ""
    """Of the thread, task or child, with "#" for each number. Only in `Stacks.others`."""
    count: int = 1
    """How many such threads, tasks or children a rank has, at most."""
    rank_states: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    """Its ranks by their states in the dashboard, the most troubling first. `%stacks` and
    `viceroy stacks` fill it in, and show it in place of `state`."""

    def __repr__(self) -> str:
        where = f" in {self.frames[-1]}" if self.frames else ""
        return f"<{self.mesh} {_views.name_ranks(self.ranks)}: {_layout.condition(self)}{where}>"

    def to_json(self) -> dict[str, Any]:
        found = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return found | {"frames": [frame.to_json() for frame in self.frames]}


@dataclasses.dataclass(repr=False)
class Stacks(_views.Report):
    groups: list[Group]
    """What each rank is doing, smallest group first. A rank is in exactly one."""
    others: list[Group]
    """The ranks' other threads, waiting asyncio tasks and child processes."""
    notes: list[str]
    """What is missing or was found in another way, and why."""

    _meshes: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """The target that each name of a mesh stands for."""

    _template = "stacks.html"

    def _with_states(self, known: Mapping[tuple[str, int], str]) -> "Stacks":
        """`known` is by mesh and rank."""

        def named(group: Group) -> Group:
            by_state = defaultdict(list)
            for rank in group.ranks:
                by_state[known.get((group.mesh, rank), "no answer")].append(rank)
            found = {state: by_state[state] for state in STATES if state in by_state}
            return dataclasses.replace(group, rank_states=found)

        # A rank that could not be read, or has died, already says so.
        kept = ("dead", "no answer", "stopped")
        groups = [group if group.state in kept else named(group) for group in self.groups]
        return dataclasses.replace(self, groups=groups)

    def _sections(self) -> list[_layout.Section]:
        meshes = dict.fromkeys(group.mesh for group in self.groups)
        return [
            _layout.Section(
                [group for group in self.groups if group.mesh == mesh],
                [group for group in self.others if group.mesh == mesh],
            )
            for mesh in meshes
        ]

    def __str__(self) -> str:
        parts = ["\n".join(_section_lines(section)) for section in self._sections()]
        return "\n\n".join(filter(None, [*parts, "\n".join(self.notes)]))

    def to_json(self) -> dict[str, Any]:
        return {
            "groups": [group.to_json() for group in self.groups],
            "others": [group.to_json() for group in self.others],
            "notes": self.notes,
        }


def _section_lines(section: _layout.Section) -> Iterator[str]:
    yield section.title
    yield from _branch_lines(section.branches, "")
    if section.groups_left_out:
        yield section.groups_left_out
    if section.others:
        yield f"\n{section.others_title}"
        yield from _branch_lines(section.others, "")
    if section.others_left_out:
        yield section.others_left_out


def _branch_lines(branches: list[_layout.Branch], margin: str) -> Iterator[str]:
    for branch in branches:
        last = branch is branches[-1]
        state = f": {branch.condition}" if branch.condition else ""
        yield f"{margin}{'└─' if last else '├─'} {branch.title}{state}"
        inside = margin + ("   " if last else "│  ")
        rail = inside + ("│ " if branch.branches else "  ")
        for row in branch.rows:
            if isinstance(row, str):
                yield f"{rail}[{row}]"
                continue
            yield f"{rail}{row}{'  ' + row.source if row.source else ''}"
            yield from (f"{rail}    {name} = {text}" for name, text in _layout.variables(row))
        yield from _branch_lines(branch.branches, inside)
