"""The result of sampling, and its flame graph."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

from viceroy import _views
from viceroy._reports.frames import Frame

MOST_DIFFERENCES = 8
MOST_OWN_GRAPHS = 3
DEEPEST = 60
NARROWEST_BAR = 0.004
SMALLEST_IN_TEXT = 0.03


@dataclasses.dataclass(frozen=True, repr=False)
class Difference:
    """A place where some ranks spend more of their time than the rest do."""

    mesh: str
    ranks: list[int]
    frames: list[Frame]
    """Outermost first; empty if the time is spent idle. The last has line 0 if the time is spread
    over its function."""
    share: float
    """Of those ranks' time, from 0 to 1."""
    others_share: float
    """The median among the other ranks."""

    def __repr__(self) -> str:
        where = f"in {self.frames[-1]}" if self.frames else "idle"
        users = [frame for frame in self.frames if not frame.library]
        if users and users[-1] is not self.frames[-1]:
            where = f"in {users[-1]}, down {where}"
        spend = "spends" if len(self.ranks) == 1 else "spend"
        return (
            f"{_views.name_in(self.mesh, self.ranks)} {spend} {self.share:.0%} of the time "
            f"{where}; the others {self.others_share:.0%}"
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"frames": [frame.to_json() for frame in self.frames]}


@dataclasses.dataclass(frozen=True)
class Sampled:
    """One stack, and how many times it was seen on each rank."""

    mesh: str
    frames: list[Frame]
    samples: dict[int, int]


@dataclasses.dataclass
class Bar:
    """A function in a flame graph. `left` and `width` are shares of the whole."""

    function: str
    file: str
    library: bool
    depth: int
    width: float = 0
    left: float = 0
    differs: bool = False
    inner: dict[tuple[str, str], "Bar"] = dataclasses.field(default_factory=dict)

    def placed(self, narrowest: float) -> Iterator["Bar"]:
        """The bars within this one, each before its own, the widest first."""
        left = self.left
        for bar in sorted(self.inner.values(), key=lambda bar: -bar.width):
            bar.left, left = left, left + bar.width
            if bar.width >= narrowest:
                yield bar
                yield from bar.placed(narrowest)


@dataclasses.dataclass(repr=False)
class Profile(_views.Report):
    differences: list[Difference]
    """Largest first. Empty if all ranks spend their time alike."""
    stacks: list[Sampled]
    seconds: float
    notes: list[str]

    _template = "profile.html"

    def collapsed(self) -> str:
        """In the text format that speedscope and flamegraph.pl read, a stack to a line."""
        counts: Counter[str] = Counter()
        for stack in self.stacks:
            names = [stack.mesh, *([str(frame) for frame in stack.frames] or ["(idle)"])]
            counts[";".join(name.replace(";", ",") for name in names)] += sum(
                stack.samples.values()
            )
        return "".join(f"{names} {count}\n" for names, count in sorted(counts.items()))

    def _bars(self, mesh: str, ranks: set[int] | None, narrowest: float) -> list[Bar]:
        def within(bar: Bar, frames: list[Frame]) -> Iterator[Bar]:
            for frame in frames or [Frame("(idle)", "", 0, native=True)]:
                key = frame.function, frame.file
                if bar.depth < DEEPEST and key != (bar.function, bar.file):  # Recursion is one bar.
                    fresh = Bar(*key, frame.library, bar.depth + 1)
                    yield (bar := bar.inner.setdefault(key, fresh))

        root = Bar("", "", True, -1)
        counts = [
            (stack, sum(n for rank, n in stack.samples.items() if ranks is None or rank in ranks))
            for stack in self.stacks
            if stack.mesh == mesh
        ]
        total = sum(count for _, count in counts)
        for stack, count in counts:
            for bar in within(root, stack.frames):
                bar.width += count / total
        for difference in self.differences:
            if difference.mesh == mesh and (ranks is None or ranks == {*difference.ranks}):
                [*within(root, difference.frames)][-1].differs = True
        return list(root.placed(narrowest))

    def _graphs(self, narrowest: float = NARROWEST_BAR) -> Iterator[tuple[str, list[Bar]]]:
        """Each mesh's, and then those of the ranks that differ, which are lost among many."""
        for mesh in dict.fromkeys(stack.mesh for stack in self.stacks):
            samples = sum(
                (Counter(s.samples) for s in self.stacks if s.mesh == mesh), Counter[int]()
            )
            title = (
                f"{mesh}: {_views.count(samples.total(), 'sample')} of "
                f"{_views.count(len(samples), 'rank')} in {_views.format_seconds(self.seconds)}"
            )
            yield title, self._bars(mesh, None, narrowest)
        for odd in self.differences[:MOST_OWN_GRAPHS]:
            title = f"{_views.name_in(odd.mesh, odd.ranks)} alone"
            yield title, self._bars(odd.mesh, {*odd.ranks}, narrowest)

    def _findings(self) -> list[str]:
        found = [f"{difference}." for difference in self.differences[:MOST_DIFFERENCES]]
        if (more := len(self.differences) - len(found)) > 0:
            found.append(f"{more:,} smaller differences are not shown.")
        if not found and len({rank for stack in self.stacks for rank in stack.samples}) > 1:
            found.append("No rank differs from the rest.")
        return found

    def __str__(self) -> str:
        parts = ["\n".join(self._findings())]
        for title, bars in self._graphs(SMALLEST_IN_TEXT):
            lines = [
                f"{bar.width:5.0%}  {'  ' * bar.depth}{bar.function}"
                + ("  <- differs" if bar.differs else "")
                for bar in bars
            ]
            parts.append("\n".join([title, *lines]))
        return "\n\n".join(filter(None, [*parts, "\n".join(self.notes)]))

    def to_json(self) -> dict[str, Any]:
        stacks = [
            {
                "mesh": stack.mesh,
                "frames": [frame.to_json() for frame in stack.frames],
                "samples": {str(rank): count for rank, count in stack.samples.items()},
            }
            for stack in self.stacks
        ]
        differences = [difference.to_json() for difference in self.differences]
        return vars(self) | {"differences": differences, "stacks": stacks}
