"""The results of a call, in the shape of the slice that was called."""

from collections.abc import Iterator
from typing import Any

from viceroy._native.shape import Slice
from viceroy._runtime import pickling
from viceroy._runtime.points import Point
from viceroy._runtime.wire import Payload
from viceroy.actor._mesh import Mesh

_MOST_SHOWN = 32


class ValueMesh[R](Mesh):
    """Iterating gives `(Point, value)` pairs. A value is unpickled when it is first read."""

    def __init__(self, labels: tuple[str, ...], ranks: Slice, payloads: dict[int, Payload]) -> None:
        self._labels = labels
        self._ranks = ranks
        self._payloads = payloads
        self._values: dict[int, R] = {}

    def _value(self, position: int) -> R:
        if (payload := self._payloads.get(position)) is not None:
            self._values.setdefault(position, pickling.loads(payload))
            self._payloads.pop(position, None)
        return self._values[position]

    def get(self, rank: int) -> R:
        if not 0 <= rank < len(self):
            raise IndexError(f"rank {rank} is out of range for a mesh of {len(self)}")
        return self._value(self._ranks[rank])

    def item(self, **coords: int) -> R:
        """The value at a point. Every dimension must be given."""
        if coords.keys() != set(self._labels):
            raise KeyError(f"item() needs exactly {list(self._labels)}, and got {list(coords)}")
        return self.slice(**coords).get(0)

    def values(self) -> Iterator[R]:
        return map(self._value, self._ranks.ranks())

    def items(self) -> Iterator[tuple[Point, R]]:
        extent = self.extent
        return ((Point(rank, extent), value) for rank, value in enumerate(self.values()))

    __iter__ = items

    def __getstate__(self) -> dict[str, Any]:
        values = dict(zip(self._ranks.ranks(), self.values(), strict=True))
        return vars(self) | {"_payloads": {}, "_values": values}

    def __repr__(self) -> str:
        shown = range(min(len(self), _MOST_SHOWN))
        lines = [f"  {Point(rank, self.extent)}: {self.get(rank)!r}" for rank in shown]
        if len(self) > _MOST_SHOWN:
            lines.append(f"  ... and {len(self) - _MOST_SHOWN} more")
        return "\n".join([f"ValueMesh({self.extent}):", *lines])
