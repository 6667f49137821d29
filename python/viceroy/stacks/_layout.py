"""Arranges groups for reading, in the same way for text and for HTML: as a tree whose size is
bounded however many ranks, groups and frames there are."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from viceroy import _views
from viceroy._reports.frames import Frame

if TYPE_CHECKING:
    from viceroy.stacks._report import Group

MOST_GROUPS = 24
MOST_ROWS = 160
MOST_VALUES = 4
LONGEST_CYCLE = 12

#: Of a rank, "running" and "waiting" mean something else: in an endpoint, and for another rank.
_OF_A_THREAD = {"running": "on a CPU", "waiting": "asleep"}

#: A frame, or words that stand for some.
Row = Frame | str


@dataclasses.dataclass
class Branch:
    """Frames that some ranks share, and then the branches into which they part."""

    title: str
    ranks: list[int]
    rows: list[Row]
    branches: list["Branch"] = dataclasses.field(default_factory=list)
    state: str = ""  # Empty, as is `condition`, unless it is a group's end.
    condition: str = ""

    def passages(self) -> Iterator[tuple[bool, list[Row]]]:
        """The rows in runs, each with whether it can be hidden: a long run of library frames,
        other than the last two, which say what is being waited for."""
        for library, run in itertools.groupby(
            self.rows, lambda row: isinstance(row, Frame) and row.library
        ):
            rows = list(run)
            if library and len(rows) > 4:
                yield True, rows[:-2]
                rows = rows[-2:]
            yield False, rows


class Section:
    """One mesh's part of a report. Both lists are smallest first."""

    def __init__(self, groups: list["Group"], others: list["Group"]) -> None:
        ranks = [rank for group in groups for rank in group.ranks]
        self.span = max(ranks) + 1
        self.title = (
            f"{groups[0].mesh}: {_views.count(len(ranks), 'rank')} "
            f"in {_views.count(len(groups), 'group')}"
        )
        shown, self.groups_left_out = _bounded(groups)
        self.branches = _branches(shown, 0)
        shown, self.others_left_out = _bounded(others)
        self.others = [_leaf(group, 0, f"{_label(group)} on ") for group in shown]
        self.others_title = f"Other threads, tasks and child processes ({len(others):,})"

    @staticmethod
    def variables(frame: Frame) -> list[tuple[str, str]]:
        return variables(frame)


def condition(group: "Group") -> str:
    """The state, and what else there is to say of it."""
    is_idle = group.state == "waiting" and not group.frames and not group.name
    if states := group.rank_states:
        parts = [f"{_views.name_ranks(ranks)} {state}" for state, ranks in states.items()]
        words = "; ".join(parts if len(states) > 1 else states)
        if group.state == "holding the GIL":
            return f"{words}, holding the GIL"
        if group.running and list(states) != ["running"]:
            whose = "" if group.running == group.ranks else f"{_views.name_ranks(group.running)} "
            return f"{words} ({whose}on a CPU)"
        return f"{words} (in no endpoint)" if is_idle else words
    if is_idle:
        return "idle (in no endpoint)"
    if group.state not in _OF_A_THREAD or not 0 < len(group.running) < len(group.ranks):
        return _OF_A_THREAD.get(group.state, group.state)
    if group.state == "waiting":
        return f"asleep ({_views.name_ranks(group.running)} on a CPU)"
    return f"on a CPU ({_views.name_ranks(sorted({*group.ranks} - {*group.running}))} asleep)"


def variables(frame: Frame) -> list[tuple[str, str]]:
    """Each variable with its value, or with its rarest values where ranks differ."""
    found = []
    for name, values in frame.locals.items():
        holders = defaultdict(list)
        for rank, value in sorted(values.items()):
            holders[value].append(rank)
        rarest = sorted(holders, key=lambda value: len(holders[value]))
        parts = [f"{value} on {_views.name_ranks(holders[value])}" for value in rarest]
        if len(parts) > MOST_VALUES + 1:
            parts[MOST_VALUES - 1 : -1] = [f"{len(parts) - MOST_VALUES:,} more values"]
        found.append((name, "; ".join(parts) if len(parts) > 1 else rarest[0]))
    return found


def _label(group: "Group") -> str:
    kind = {"thread": "thread", "task": "task", "child": "child process"}[group.kind]
    return f"{kind} {group.name}" + (f" ×{group.count}" if group.count > 1 else "")


def _bounded(groups: list["Group"]) -> tuple[list["Group"], str]:
    """The smallest groups, which are the suspects, and the largest, which is the norm."""
    if len(groups) <= MOST_GROUPS:
        return groups, ""
    left_out = f"{len(groups) - MOST_GROUPS:,} more are not shown; to_json() has them all."
    return [*groups[: MOST_GROUPS - 1], groups[-1]], left_out


def _leaf(group: "Group", depth: int, prefix: str = "") -> Branch:
    title = prefix + _views.name_ranks(group.ranks)
    rows = _rows(group.frames[depth:])
    state = next(iter(group.rank_states), _OF_A_THREAD.get(group.state, group.state))
    return Branch(title, group.ranks, rows, state=state, condition=condition(group))


def _branches(groups: list["Group"], depth: int) -> list[Branch]:
    """Of groups that share their first `depth` frames."""
    ways: dict[object, list[Group]] = defaultdict(list)
    for group in groups:
        ways[group.frames[depth] if depth < len(group.frames) else id(group)].append(group)

    found = []
    for together in ways.values():
        if len(together) == 1:
            found.append(_leaf(together[0], depth))
            continue
        columns = zip(*(group.frames[depth:] for group in together), strict=False)
        shared = [_joined(c) for c in itertools.takewhile(lambda c: len({*c}) == 1, columns)]
        ranks = sorted(rank for group in together for rank in group.ranks)
        onward = _branches(together, depth + len(shared))
        found.append(Branch(_views.name_ranks(ranks), ranks, _rows(shared), onward))
    return found


def _joined(frames: tuple[Frame, ...]) -> Frame:
    """One frame, with the variables of all the groups that share it."""
    values: dict[str, dict[int, str]] = defaultdict(dict)
    for frame in frames:
        for name, by_rank in frame.locals.items():
            values[name].update(by_rank)
    return dataclasses.replace(frames[0], locals=values) if values else frames[0]


def _rows(frames: list[Frame]) -> list[Row]:
    """The frames, with recursion written once: as its innermost round, whose variables matter."""
    rows: list[Row] = []
    at = 0
    while at < len(frames):
        length, times = _cycle(frames, at)
        if times > 1:
            what = "frame comes" if length == 1 else f"{length} frames come"
            rows.append(f"the next {what} {times:,} times")
        at += length * times
        rows += frames[at - length : at]
    if len(rows) > MOST_ROWS:
        rows[MOST_ROWS // 4 : -MOST_ROWS * 3 // 4] = [f"{len(rows) - MOST_ROWS:,} more frames"]
    return rows


def _cycle(frames: list[Frame], at: int) -> tuple[int, int]:
    """The length of the shortest run that comes over three times in a row here, and how often."""
    for length in range(1, LONGEST_CYCLE + 1):
        end = at + length
        while end < len(frames) and frames[end] == frames[end - length]:
            end += 1
        if (times := (end - at) // length) > 3:
            return length, times
    return 1, 1
