"""Large values, which stay where they are while a job is healthy, and are read after it fails."""

import copy
import functools
import io
import itertools
import sys
import weakref
from array import array
from collections.abc import Buffer, Callable
from pathlib import Path
from typing import Any, Protocol, cast

from viceroy import _device
from viceroy._native import step as native
from viceroy._replay.format import tensors, wanted
from viceroy._replay.record.late import Late
from viceroy._replay.state.unchanged import Weight

_LARGEST_BUFFER = 16 << 10
_LARGEST_STATE = 1 << 20  # Of a tensor that a checkpoint copies.


class Value(Protocol):
    def read(self) -> tuple[Buffer, int] | None:
        """Its bytes, which need not be a copy, and their sample. None if it is gone."""

    def look(self) -> tuple[int, int] | None:
        """Its size and its sample."""

    def pinned(self) -> "Value":
        """The same value, which it keeps alive."""


def _sample(tensor: Any) -> int:
    if tensor.is_cuda:
        return tensors.sample_from(tensors.Bytes(tensors.middle_bytes(tensor)))
    return tensors.sample_of(tensor)


class Computed:
    """A tensor that a function gives when it is asked for."""

    def __init__(self, compute: Callable[[], Any], holders: list[Callable[[], Any]]) -> None:
        self._compute, self._holders = compute, holders
        self._pinned: list[Any] = []

    def read(self) -> tuple[Buffer, int] | None:
        tensor = self._compute()
        return None if tensor is None else (memoryview(tensors.Bytes(tensor)), _sample(tensor))

    def look(self) -> tuple[int, int] | None:
        try:
            tensor = self._compute()
            return None if tensor is None else (tensor.nbytes, _sample(tensor))
        except RuntimeError:  # Its GPU has failed.
            return None

    def peek(self) -> int | None:
        """Its sample, or None if that would mean waiting for a GPU."""
        if (tensor := self._compute()) is None or not tensor.is_cuda:
            return 0 if tensor is None else tensors.sample_of(tensor)
        seen = _device.peek([tensors.middle_bytes(tensor)])
        return None if seen is None else tensors.sample_from(tensors.Bytes(seen[0]))

    def pinned(self) -> Value:
        twin = copy.copy(self)  # This one may serve for later steps too.
        twin._pinned = [reference() for reference in self._holders]
        return twin


def _view(storage: Callable[[], Any], dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    held = storage()
    if held is None or not held.nbytes():  # FSDP frees a storage by resizing it.
        return None
    empty = sys.modules["torch"].empty(0, dtype=dtype, device=held.device)
    return empty.set_(held, offset, shape, strides)


class InPlace(Computed):
    """A tensor, by a weak reference to its storage: torch refuses to swap one that has any."""

    def __init__(self, tensor: Any) -> None:
        storage = weakref.ref(tensor.untyped_storage())
        layout = (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        super().__init__(functools.partial(_view, storage, *layout), [storage])


class Pickled:
    def __init__(self, pickled: Callable[[], bytes]) -> None:
        self._pickled, self._data = pickled, b""

    def read(self) -> tuple[Buffer, int] | None:
        try:
            self._data = self._data or self._pickled()
        except Exception:  # Too large, or changed meanwhile.
            return None
        return self._data, 0

    def look(self) -> tuple[int, int] | None:
        return self.read() and (len(self._data), 0)

    def pinned(self) -> Value:
        return self


class Spilled:
    """A value that was written to a file, since it was about to change."""

    def __init__(self, path: Path, data: Buffer, sample: int) -> None:
        self._path, self._sample = path, sample
        self._size = path.write_bytes(memoryview(data))

    def read(self) -> tuple[Buffer, int] | None:
        return self._path.read_bytes(), self._sample

    def look(self) -> tuple[int, int] | None:
        return self._size, self._sample

    def pinned(self) -> Value:
        return self


class Listed:
    """What deferring some weights takes, for as long as they keep their memory."""

    def __init__(self, weights: list[Weight]) -> None:
        self.values = {each.key: InPlace(each.shard) for each in weights}
        lines = (wanted.line(each.key, each.shard.nbytes, True, each.untrained) for each in weights)
        self.listing = b"".join(lines)
        self.spans = array("Q", [n for each in weights for n in tensors.sampled_span(each.shard)])
        self.has_gpus = any(each.shard.is_cuda for each in weights)
        self.ends = [(weights[at].key, at) for at in (0, -1) if weights]


class Deferred:
    """Those of the step in progress."""

    def __init__(self, allowance: int, late: Late) -> None:
        """In one step, `allowance` bytes of activations and inputs are copied at once."""
        self.values: dict[str, Value] = {}
        self.updates = 0
        self._allowance = self._left = allowance
        self._untold: list[Buffer] = []  # Listings and their samples, in turn.
        self._late = late
        # Bytes of those on a GPU, each with the place for its sample.
        self._unsampled: list[tuple[Any, array[int], int]] = []
        # The keys of the first weight and the last, each with the place of its sample.
        self._probes: list[tuple[str, array[int], int]] = []
        self._numbers = itertools.count()

    def begin_step(self) -> None:
        self.values, self._left = {}, self._allowance
        self._untold, self._probes, self._unsampled = [], [], []

    def have_moved(self) -> bool:
        """Whether a weight has changed since the step began, as when a message loaded new ones."""
        now = {key: cast(InPlace, self.values[key]).peek() for key, _, _ in self._probes}
        self._late.collect()
        return any(then[at] and now[key] not in (None, then[at]) for key, then, at in self._probes)

    def want(self, listing: bytes, samples: array[int]) -> None:
        self._untold += listing, samples

    def take_wanted(self, end: int | None = None) -> list[Buffer]:
        """The fields of a WANTED record, for those since the last. Empty if none is needed."""
        untold, self._untold = self._untold, []
        unsampled, self._unsampled = self._unsampled, []
        if unsampled:
            untold = self._once_sampled(untold, unsampled)
        elif not untold and end is None:
            return []
        return [b"%d" % self.updates, b"" if end is None else b"%d" % end, *untold]

    def _once_sampled(
        self, untold: list[Buffer], unsampled: list[tuple[Any, array[int], int]]
    ) -> list[Buffer]:
        places = [(len(middle), samples, at) for middle, samples, at in unsampled]

        def sampled() -> bytes:
            data = io.BytesIO(tensors.Bytes(joined))
            for size, samples, at in places:
                samples[at] = tensors.sample_from(data.read(size))
            return b"".join(untold[1::2])

        with self._late.batch() as batch:
            device = unsampled[0][0].device
            parts = [middle.to(device, non_blocking=True) for middle, _, _ in unsampled]
            joined = batch.copies.add(sys.modules["torch"].cat(parts))
            return [b"".join(untold[::2]), batch.field(sampled)]

    def affords(self, size: int) -> bool:
        affordable = size <= self._left
        self._left -= size * affordable
        return affordable

    def tensor(self, tensor: Any, needed: bool, key: str = "", pinned: bool = False) -> str:
        key = key or f"value {next(self._numbers)}"
        self.values[key] = InPlace(tensor).pinned() if pinned else InPlace(tensor)
        samples = wanted.samples([tensors.sample_of(tensor)])
        if tensor.is_cuda:
            self._unsampled.append((tensors.middle_bytes(tensor), samples, 0))
        self.want(wanted.line(key, tensor.nbytes, needed), samples)
        return key

    def received_weight(self, tensor: Any) -> str | None:
        """What DDP sends after its start is buffers, which the forward pass goes on to change."""
        is_buffer = self.updates or tensor.nbytes <= _LARGEST_BUFFER
        return None if is_buffer and self.affords(tensor.nbytes) else self.tensor(tensor, True)

    def input(self, tensor: Any) -> str | None:
        return None if self.affords(tensor.nbytes) else self.tensor(tensor, True, pinned=True)

    # For a checkpoint

    def weights(self, weights: Callable[[], list[Weight]], earlier: Any = None) -> Listed:
        listed: Listed = earlier or Listed(weights())
        samples = wanted.samples(native.samples(listed.spans))
        if listed.has_gpus:
            on_gpus = [(at, each.shard) for at, each in enumerate(weights()) if each.shard.is_cuda]
            self._unsampled += [(tensors.middle_bytes(each), samples, at) for at, each in on_gpus]
        self.values |= listed.values
        self.want(listed.listing, samples)
        self._probes += [(key, samples, at) for key, at in listed.ends]
        del self._probes[1:-1]
        return listed

    def state(self, tensor: Any) -> str | None:
        if tensor.nbytes <= _LARGEST_STATE and self.affords(tensor.nbytes):
            return None
        # One with a graph is an activation of the step before.
        return self.tensor(tensor, False) if tensor.grad_fn is None else ""

    def value(self, pickled: Callable[[], bytes]) -> str:
        key = f"value {next(self._numbers)}"
        self.values[key] = Pickled(pickled)
        self.want(wanted.line(key, 0, False), wanted.no_samples(1))
        return key
