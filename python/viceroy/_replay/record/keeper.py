"""Keeps a rank's deferred values as they are until its trace has been saved, and hands them out.

The functions at the end run on a lane, for whoever saves a trace of this rank or of a peer.
"""

import contextlib
import os
import pickle
import shutil
import threading
from collections.abc import Buffer, Callable
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from viceroy._replay.format.wanted import Wanted, stamp
from viceroy._replay.record.deferred import Deferred, Spilled, Value
from viceroy._replay.state.layer import Layer, NoLayer

PIECE = 32 << 20
#: For how long a failure's values are kept unasked, and a hold lasts with no word from its owner.
LEASE_SECONDS = 30
_SECONDS_FOR_AN_UPDATE = 10
_SECONDS_BETWEEN_SPILLS = 600
_SECONDS_STALLED, _SECONDS_BETWEEN_LOOKS = 2, 0.05
_MOST_LAYERS = 4

keepers: dict[int, "Keeper"] = {}  # By mesh.


class Keeper:
    def __init__(self, directory: Path, quota: int) -> None:
        self.deferred: Deferred | None = None
        #: How far the actor's log has come. None between messages, and once it is not recorded.
        self.position: Callable[[], object] = lambda: None
        self._folder, self._quota = directory / "spilled", quota
        self._changed = threading.Condition()
        self._pinned: dict[
            str, tuple[int, Value]
        ] = {}  # With the count of updates that each is of.
        self._layers: dict[str, Layer | NoLayer] = {}  # By the moment of the failure.
        self._held_until = self._pinned_until = 0.0
        self._spilled_at = -float(_SECONDS_BETWEEN_SPILLS)
        self._timer: threading.Timer | None = None
        self._updating = self._ended = False
        self._opened: tuple[str, memoryview] | None = None

    # On the actor's thread

    def failed(self, moment: str, layer: Layer | NoLayer) -> None:
        with self._changed:
            self._updating = False
            if len(self._layers) < _MOST_LAYERS:
                self._layers[moment] = layer
            if self.deferred is not None:
                for key, value in self.deferred.values.items():
                    self._pinned.setdefault(key, (self.deferred.updates, value.pinned()))
            self._pinned_until = monotonic() + LEASE_SECONDS
            self._expire_later()

    def before_update(self) -> None:
        """Waits for a save that is under way. A failure that nobody has asked about yet, as when
        calls are queued, has its values written out."""
        with self._changed:
            while (left := self._held_until - monotonic()) > 0:
                self._changed.wait(left)
            if self._pinned and monotonic() > self._spilled_at + _SECONDS_BETWEEN_SPILLS:
                self._spilled_at = monotonic()
                with contextlib.suppress(OSError):
                    self._spill()
            self._updating = True

    def after_update(self) -> None:
        with self._changed:
            self._updating = False
            self._changed.notify_all()

    def await_hold(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._held_until > monotonic(), seconds)

    def _spill(self) -> None:
        size = sum((value.look() or (0,))[0] for _, value in self._pinned.values())
        self._folder.mkdir(exist_ok=True)
        if size > min(self._quota, shutil.disk_usage(self._folder).free // 2):
            return
        for number, (key, (updates, value)) in enumerate(list(self._pinned.items())):
            if found := value.read():
                self._pinned[key] = (updates, Spilled(self._folder / str(number), *found))
        self._pinned_until = monotonic() + _SECONDS_BETWEEN_SPILLS

    def end(self) -> None:
        with self._changed:
            self._ended, self.position = True, lambda: None
            if self._timer is None:
                self.release()

    # On other threads

    def hold(self) -> None:
        with self._changed:
            self._held_until = monotonic() + LEASE_SECONDS
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._updating, _SECONDS_FOR_AN_UPDATE)

    def release(self) -> None:
        with self._changed:
            self._held_until, self._opened = 0.0, None
            self._pinned, self._layers = {}, {}
            shutil.rmtree(self._folder, ignore_errors=True)
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if self._ended:
                self.deferred = None
                for mesh in [mesh for mesh, keeper in list(keepers.items()) if keeper is self]:
                    del keepers[mesh]
            self._changed.notify_all()

    def _expire_later(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(LEASE_SECONDS, self._expire)
            self._timer.name, self._timer.daemon = "viceroy-keeper", True
            self._timer.start()

    def _expire(self) -> None:
        with self._changed:
            self._timer = None
            if max(self._held_until, self._pinned_until) > monotonic():
                self._expire_later()
            else:
                self.release()

    def find(self, wanted: Wanted) -> tuple[Value, int] | None:
        """The value and its size, if it is still as it was."""
        candidates = [self._pinned.get(wanted.key)]
        if (deferred := self.deferred) is not None and wanted.key in deferred.values:
            candidates.append((deferred.updates, deferred.values[wanted.key]))
        for updates, value in filter(None, candidates):
            unmoved = isinstance(value, Spilled) or (deferred and deferred.updates == updates)
            found = value.look() if unmoved else None
            # What FSDP gathers on a GPU has a stamp with no sample.
            is_same = found and wanted.stamp in (stamp(updates, found[1]), stamp(updates))
            if found and is_same and wanted.size in (0, found[0]):
                return value, found[0]
        return None

    def piece(self, wanted: Wanted, offset: int) -> Buffer:
        with self._changed:
            self._held_until = monotonic() + LEASE_SECONDS
        if self._opened is None or self._opened[0] != wanted.key:
            found = self.find(wanted)
            if not (content := found and found[0].read()):
                raise LookupError(f"{wanted.key} has changed")
            self._opened = (wanted.key, memoryview(content[0]))
        return self._opened[1][offset : offset + PIECE]

    def layer(self, moment: str) -> Layer:
        found = self._layers.get(moment, NoLayer("its layer is no longer in memory"))
        if isinstance(found, NoLayer):
            raise found
        updates = {updates for updates, _ in self._pinned.values()}
        if self.deferred is not None and updates - {self.deferred.updates}:
            raise NoLayer("the layer's weights have changed too")
        return found


def _file_of(wanted: Wanted) -> str | None:
    """Its path, if this host has the file as it was read."""
    _, modified, size, path = wanted.key.split(" ", 3)
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if (status.st_mtime_ns, status.st_size) == (int(modified), int(size)):
            return path
    return None


def is_stalled(mesh: int) -> bool | None:
    """Whether the actor stays at one place of a call for a while. None if it is in no call."""
    keeper, places, deadline = keepers.get(mesh), set[object](), monotonic() + _SECONDS_STALLED
    while len(places) <= 3 and monotonic() < deadline:
        if keeper is None or (place := keeper.position()) is None:
            return None
        places.add(place)
        sleep(_SECONDS_BETWEEN_LOOKS)
    return len(places) <= 3


def hold(mesh: int) -> None:
    if keeper := keepers.get(mesh):
        keeper.hold()


def release(mesh: int) -> None:
    if keeper := keepers.get(mesh):
        keeper.release()


def offers(mesh: int, wanted: list[Wanted]) -> dict[str, int]:
    """The sizes of those that this process can give, by key."""
    sizes = {}
    for each in wanted:
        if each.key.startswith("file "):
            if _file_of(each):
                sizes[each.key] = each.size
        elif (keeper := keepers.get(mesh)) and (found := keeper.find(each)):
            sizes[each.key] = found[1]
    return sizes


def pieces(mesh: int, asked: list[tuple[Wanted, int]]) -> list[pickle.PickleBuffer]:
    """Up to `PIECE` bytes of each, from an offset."""
    found: list[Buffer] = []
    for wanted, offset in asked:
        if not wanted.key.startswith("file "):
            found.append(keepers[mesh].piece(wanted, offset))
        elif path := _file_of(wanted):
            with open(path, "rb") as file:
                found.append(os.pread(file.fileno(), PIECE, offset))
        else:
            raise LookupError(f"{wanted.key} has changed")
    return list(map(pickle.PickleBuffer, found))


def layer(mesh: int, moment: str, limit: int) -> str | tuple[str, list[Any]]:
    """Its name and its records, or why there are none."""
    try:
        if (keeper := keepers.get(mesh)) is None:
            raise NoLayer("its layer is no longer in memory")
        found = keeper.layer(moment)
        made = found.records(limit)
    except NoLayer as why:
        return str(why)
    return found.name, [(kind, list(map(pickle.PickleBuffer, fields))) for kind, fields in made]
