"""Keeps a log bounded: a head, and the two latest stretches, each starting at a checkpoint.

Two, so that a failure just after a checkpoint still has its cause in the trace. The head is the
first stretch, and any later one in which the actor built something that a checkpoint cannot hold.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic, thread_time
from types import FrameType
from typing import Any

from viceroy._native.trace import Log
from viceroy.replay._format import records
from viceroy.replay._state import checkpoint, frames
from viceroy.replay._state.anchors import Anchors
from viceroy.replay._state.progress import Progress

#: Messages and steps in a stretch, unless bytes or seconds end it sooner.
STRETCH = 400
_STRETCH_BYTES = 32 << 20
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


class Allowance:
    """Seconds that come at `share` of the clock's rate, and can be saved up to `most`."""

    def __init__(self, most: float, share: float) -> None:
        self._most, self._share = most, share
        self._left, self._since = most, monotonic()
        self.spent = 0.0

    def spend(self, seconds: float) -> bool:
        """False if there were not that many."""
        before, self._since = self._since, monotonic()
        self._left = min(self._most, self._left + self._share * (self._since - before)) - seconds
        self.spent += seconds
        return self._left >= 0


class Retention:
    def __init__(
        self, log: Log, budget: int, scrub: Callable[[bytes], bytes], progress: Progress
    ) -> None:
        self._log, self._scrub, self._progress = log, scrub, progress
        self._budget, self._largest_stretch = budget, budget // 8
        self._anchors: Anchors | None = None
        self._position: tuple[Any, ...] = ()  # Where the head ends; () between messages.
        self._structure: Any = None
        self._lost: set[str] = set()
        self._yields: set[frames.Position] = set()  # Of the generators, where the head ends.
        self._put_off = 0
        self._head_parts = 0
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
        self._anchors, self._position = anchors, position
        self._structure = self._structure_of(anchors)
        self._lost |= {checkpoint.kind_of(value) for _, _, value in anchors.alive()}
        self._yields = frames.yields_of(value for _, _, value in anchors.alive())
        self._head_parts += 1
        return True

    def _structure_of(self, anchors: Anchors) -> Any:
        return checkpoint.structure(anchors), set(self._progress.tasks)

    def reaches(self, running: list[FrameType]) -> bool:
        """Whether a replay of the head could load a checkpoint taken now."""
        return (
            self._anchors is not None
            and (not running or self._position == tuple(map(frames.position, running)))
            and self._structure == self._structure_of(self._anchors)
        )

    def take_checkpoint(
        self,
        roots: Callable[[], dict[str, Any]] | None,
        running: list[FrameType],
        header: bytes,
        units: int,
    ) -> bool:
        """Begins a new stretch, unless this moment will not do. With no `roots`, the head is closed
        and the current part is left alone."""
        if self._anchors and not checkpoint.is_sharded_as_usual(self._anchors):
            return False
        in_head = not self.reaches(running)
        if in_head and not (roots and self.end_head(roots(), running)):
            return False
        assert self._anchors is not None
        started = thread_time()
        data, buffers, lost, yields = checkpoint.write(self._anchors, running)
        # A replay cannot move a generator to another `yield`. Such a one is most often passing, as
        # for a loader's last batch. If it lasts, the head must end there instead.
        known = {code for code, _ in self._yields}
        moved = any(code in known for code, _ in yields - self._yields)
        self._put_off = self._put_off + 1 if moved else 0
        if 0 < self._put_off <= _MOST_PUT_OFF:
            return False
        self._put_off = 0
        unlike = moved or lost - self._lost
        if not in_head and unlike and roots and self.end_head(roots(), running):
            in_head = True
            data, buffers, _, _ = checkpoint.write(self._anchors, running)
        self._lost |= lost

        if roots and not in_head:
            self._rolling.append(self._log.part())
        self._log.begin_part()
        held = monotonic() < self._held_until and self._log.reserved() < 2 * self._largest_stretch
        while len(self._rolling) > 1 and not held:
            self._log.retire_part(self._rolling.pop(0))
        self._log.append(records.CHECKPOINT, header, self._scrub(data), *buffers)
        self._size = self._log.offset()
        needed = self._size + 2 * self._largest_stretch
        while self._rolling and self._log.reserved() + needed > self._budget:
            self._log.drop_part(self._rolling.pop(0))  # One stretch is better than none.
        self.start = Mark(units, self._size, monotonic())
        # The lesser of the last two, since a first import or a garbage collection is no guide.
        cost = thread_time() - started
        self._cost, self._last_cost = min(cost, self._last_cost), cost
        return True
