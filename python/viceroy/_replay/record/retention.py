"""Keeps a log bounded: a head, and the latest stretches, each starting at a checkpoint.

A history has two, so that a failure just after a checkpoint still has its cause in the trace. When
each step is a stretch, one is kept, since only its weights are still there. The head is the first
stretch, and any later one in which the actor built something that a checkpoint cannot hold.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from time import monotonic, thread_time
from types import FrameType
from typing import Any

from viceroy._native.trace import Log
from viceroy._replay.format import records
from viceroy._replay.inputs.progress import Progress
from viceroy._replay.record.deferred import Deferred
from viceroy._replay.state import checkpoint, frames, step_checkpoint
from viceroy._replay.state.anchors import Anchors
from viceroy._replay.state.checkpoint import Written

type Roots = Callable[[], dict[str, Any]]

#: Messages and steps in a stretch, unless bytes or seconds end it sooner.
STRETCH = 400
_STRETCH_BYTES = 32 << 20
_TRAINING_BYTES = 72 << 20  # With its checkpoint. A log holds three such stretches.
_STRETCH_SECONDS = 60
# A stretch lasts at least this many times what its checkpoint cost.
_PATIENCE = 100
_PATIENCE_FOR_BYTES = 200
_MOST_HEAD_PARTS = 8
_MOST_PUT_OFF = 2
_HOLD_SECONDS = 30


@dataclass(slots=True)
class Mark:
    """A moment, from which a stretch is measured."""

    units: int
    offset: int
    time: float


@dataclass(eq=False)
class _HeadEnd:
    """A place where a part of the head ends, and a replay can load a checkpoint."""

    number: int
    anchors: Anchors
    position: tuple[Any, ...]  # () between messages.
    structure: Any
    yields: set[frames.Position]  # Where the generators stand.

    @cached_property
    def step_writer(self) -> step_checkpoint.Writer:
        return step_checkpoint.Writer(self.anchors)

    def suits(self, yields: set[frames.Position]) -> bool:
        """A replay cannot move a generator to another `yield`."""
        known = {code for code, _ in self.yields}
        return not any(code in known for code, _ in yields - self.yields)


class Retention:
    def __init__(self, log: Log, budget: int, progress: Progress) -> None:
        self._log, self._progress = log, progress
        self._budget, self._largest_stretch = budget, budget // 8
        self._ends: list[_HeadEnd] = []  # The one last used comes last.
        self._head_parts = 0
        self._in_head = False  # Whether the current part is.
        self.head: set[int] = set()  # The numbers of its parts.
        self._lost: set[str] = set()
        self._put_off = 0
        self._rolling: list[int] = []
        self._cost = self._last_cost = 0.0
        self._size = 0
        self._held_until = 0.0
        self.start = Mark(0, 0, monotonic())

    def hold(self) -> None:
        """Gives the controller time to save a failure that the actor will outlive."""
        self._held_until = monotonic() + _HOLD_SECONDS

    def due(self, since: Mark, units: int) -> bool:
        size = self._log.offset() - since.offset
        if size > self._largest_stretch:
            return True
        if self._progress.steps_seen and size > max(_STRETCH_BYTES, _TRAINING_BYTES - self._size):
            return True
        units -= since.units
        seconds = monotonic() - since.time
        if units >= STRETCH or (seconds > _STRETCH_SECONDS and units >= STRETCH // 10):
            return seconds > _PATIENCE * self._cost
        large = size > max(_STRETCH_BYTES, 4 * self._size)
        return large and seconds > _PATIENCE_FOR_BYTES * self._cost

    def offset_worth_a_look(self) -> int:
        """Up to here in the current part, its size alone makes no checkpoint due."""
        return self.start.offset + min(self._largest_stretch, _STRETCH_BYTES)

    def end_head(self, roots: dict[str, Any], running: list[FrameType]) -> bool:
        """Makes the current part the last of the head, unless this moment will not do."""
        position = tuple(map(frames.position, running))
        if None in position or self._head_parts == _MOST_HEAD_PARTS:
            return False
        anchors = Anchors(roots)
        if not checkpoint.is_sharded_as_usual(anchors):
            return False
        self._log.append(records.ANCHORS, pickle.dumps(anchors.paths, 5))
        alive = [value for _, _, value in anchors.alive()]
        self._lost |= set(map(checkpoint.kind_of, alive))
        structure, yields = self._structure_of(anchors), frames.yields_of(alive)
        self._ends.append(_HeadEnd(self._head_parts, anchors, position, structure, yields))
        self._head_parts += 1
        self._in_head = True
        self.head.add(self._log.part())
        return True

    def _structure_of(self, anchors: Anchors) -> Any:
        return checkpoint.structure(anchors), set(self._progress.tasks)

    def _reaches(self, end: _HeadEnd, running: list[FrameType]) -> bool:
        """Whether a replay could load there a checkpoint taken now."""
        return (
            not running or end.position == tuple(map(frames.position, running))
        ) and end.structure == self._structure_of(end.anchors)

    def _find_end(self, roots: Roots | None, running: list[FrameType], choice: bool) -> bool:
        """Makes the last of the ends one that will do. With `choice`, an earlier one may."""
        if self._ends and not checkpoint.is_sharded_as_usual(self._ends[-1].anchors):
            return False
        for end in self._ends[::-1] if choice else self._ends[-1:]:
            if self._reaches(end, running):
                self._prefer(end)
                return True
        return bool(roots and self.end_head(roots(), running))

    def _prefer(self, end: _HeadEnd) -> None:
        self._ends.remove(end)
        self._ends.append(end)

    def size_of_weights(self, roots: Roots, running: list[FrameType]) -> int:
        """Of the modules that a checkpoint taken now would hold."""
        found = self._find_end(roots, running, choice=False)
        return step_checkpoint.size_of_weights(self._ends[-1].anchors) if found else 0

    def take_checkpoint(
        self, roots: Roots | None, running: list[FrameType], header: bytes, units: int, limit: int
    ) -> bool:
        """Begins a new stretch, unless this moment will not do. With no `roots`, the head is closed
        and the current part is left alone."""
        if not self._find_end(roots, running, choice=False):
            return False
        started = thread_time()
        written = checkpoint.write(self._ends[-1].anchors, running, limit)
        # A generator at another `yield` is most often passing, as for a loader's last batch. If it
        # lasts, the head must end there instead.
        moved = not self._ends[-1].suits(written.yields)
        self._put_off = self._put_off + 1 if moved else 0
        if 0 < self._put_off <= _MOST_PUT_OFF:
            return False
        self._put_off = 0
        if self._grows(moved, written, roots, running):
            written = checkpoint.write(self._ends[-1].anchors, running, limit)
        del self._ends[:-1]
        self._begin_part(retiring=bool(roots))
        self._append(header, written, units, started)
        return True

    def take_step(
        self, roots: Roots, running: list[FrameType], header: bytes, units: int, deferred: Deferred
    ) -> bool:
        """The same, with large values deferred. The trace will have just the parts of the head that
        lead to the end which is used here."""
        if not self._find_end(roots, running, choice=True):
            return False
        started = thread_time()

        def write() -> Written:
            deferred.begin_step()
            return self._ends[-1].step_writer.write(running, deferred, self._largest_stretch)

        written = write()
        moved = not self._ends[-1].suits(written.yields)
        others = (
            end for end in self._ends if end.suits(written.yields) and self._reaches(end, running)
        )
        if moved and (other := next(others, None)):
            self._prefer(other)
            written = write()
        elif self._grows(moved, written, roots, running):
            written = write()
        self._begin_part(retiring=True)
        self._append(header, written, units, started)
        self._log.append(records.WANTED, *deferred.take_wanted(self._ends[-1].number))
        self._retire(kept=0)
        return True

    def _grows(self, moved: bool, written: Written, roots: Roots | None, running: Any) -> bool:
        """Ends the head here, if the checkpoint holds what its present end could not take."""
        unlike = moved or written.lost - self._lost
        self._lost |= written.lost
        return bool(unlike and not self._in_head and roots and self.end_head(roots(), running))

    def _begin_part(self, retiring: bool) -> None:
        if retiring and not self._in_head:
            self._rolling.append(self._log.part())
        self._log.begin_part()
        self._in_head = False
        self._retire(kept=1)

    def _retire(self, kept: int) -> None:
        held = monotonic() < self._held_until and self._log.reserved() < 2 * self._largest_stretch
        while len(self._rolling) > kept and not held:
            self._log.retire_part(self._rolling.pop(0))

    def _append(self, header: bytes, written: Written, units: int, started: float) -> None:
        self._log.append(records.CHECKPOINT, header, written.data, *written.buffers)
        self._size = self._log.offset()
        needed = self._size + 2 * self._largest_stretch
        while self._rolling and self._log.reserved() + needed > self._budget:
            self._log.drop_part(self._rolling.pop(0))  # One stretch is better than none.
        self.start = Mark(units, self._size, monotonic())
        # The lesser of the last two, since a first import or a garbage collection is no guide.
        cost = thread_time() - started
        self._cost, self._last_cost = min(cost, self._last_cost), cost
