"""Keeping memory where it is, while peers or a card may touch it."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import threading
import weakref
from typing import Any

from viceroy._native import rdma as native
from viceroy.rdma._memory import Memory

type Plain = tuple[int, int, int, int, bool, native.Allocation | None]

_libc = ctypes.CDLL(None)
_libc.mremap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
_libc.mremap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_MREMAP_MAYMOVE = 1


class Pinned:
    """Keeps memory in place for as long as it lives. What a card has registered of it stays cached
    afterwards, if we shall hear of its freeing beforehand: so for tensors and NumPy's arrays."""

    def __init__(self, memory: Memory, lent: bool = False) -> None:
        self._memory = memory
        self._second: _SecondMapping | None = None
        self._stream = 0
        self._storage, self._pin = memory.storage, None
        if self._storage is None:
            self._allocation = _arrays.get(id(_array_under(memory.source))) or native.Allocation()
            return
        if memory.gpu != native.HOST:
            self._stream = sys.modules["torch"].cuda.current_stream(memory.gpu).cuda_stream
        shared = memory.gpu == native.HOST and self._storage.is_shared()
        if shared and lent:
            self._second = _SecondMapping.of(memory)
            shared = self._second is not None
        self._pin = _StoragePin.take(self._storage, shared)
        movable = memory.gpu == native.HOST and self._storage.resizable()
        self._allocation = native.Allocation() if movable else self._pin.allocation

    def plain(self, size: int) -> Plain:
        memory = self._memory
        address = self._second.address if self._second else memory.address
        return address, size, memory.gpu, self._stream, memory.writable, self._allocation

    def __del__(self) -> None:
        allocation = vars(self).pop("_allocation", None)  # It must end before the memory can.
        if self._pin is not None:
            self._pin.give_back(self._storage)
        elif allocation is not None and allocation.registered:
            array = _array_under(self._memory.source)
            # NumPy refuses to resize an array that has a weak reference.
            if array is not None and id(array) not in _arrays:
                _arrays[id(array)] = allocation
                weakref.finalize(array, _arrays.pop, id(array), None)


_arrays: dict[int, native.Allocation] = {}


def _array_under(view: memoryview) -> Any:
    """The NumPy array that owns the memory, if one does."""
    array: Any = view.obj
    numpy: Any = sys.modules.get("numpy")
    while numpy is not None and isinstance(array, numpy.ndarray):
        if array.flags.owndata:
            return array
        array = array.base
    return None


class _SecondMapping:
    """Of the same shared pages. torch unmaps its own if it shares them anew by another strategy."""

    def __init__(self, start: int, lead: int, size: int) -> None:
        self.address = start + lead
        self._unmap = functools.partial(_libc.munmap, start, lead + size)

    def __del__(self) -> None:
        self._unmap()

    @staticmethod
    def of(memory: Memory) -> "_SecondMapping | None":
        """None for a private mapping of a file, which torch calls shared too."""
        lead = memory.address % mmap.PAGESIZE
        start = _libc.mremap(memory.address - lead, 0, lead + memory.size, _MREMAP_MAYMOVE)
        return None if start == -1 else _SecondMapping(start, lead, memory.size)


class _StoragePin:
    """Holding a torch storage does not hold its memory: `resize_` and `share_memory_` free that. So
    while it is in use we own the memory, and the storage has an alias that cannot be resized."""

    def __init__(self, address: int) -> None:
        self.allocation = native.Allocation()
        self._address = address
        self._users = 0
        self._owner: Any = None

    @staticmethod
    def take(storage: Any, shared: bool) -> "_StoragePin":
        with _pinning:
            pin = _pins.get(storage)
            if pin is None or pin._address != storage.data_ptr():
                pin = _pins[storage] = _StoragePin(storage.data_ptr())
            pin._users += 1
            # torch knows shared memory by its owner, so an alias would no longer count as shared.
            fixed = shared and _forbid_resizing(storage)
            if pin._owner is None and not fixed and hasattr(storage, "_swap_data_ptr_"):
                alias = sys.modules["torch"]._C._construct_storage_from_data_pointer
                pin._owner = alias(pin._address, storage.device, storage.nbytes())
                storage._swap_data_ptr_(pin._owner)
            return pin

    def give_back(self, storage: Any) -> None:
        with _pinning:
            self._users -= 1
            # CUDA can tell us whether memory is still what was registered. The host cannot.
            cached = self.allocation.registered and storage.device.type == "cpu"
            if self._users or cached or self._owner is None:
                return
            if storage.data_ptr() == self._address:
                storage._swap_data_ptr_(self._owner)
            self._owner = None

    def __del__(self) -> None:
        del self.allocation  # Before the memory.


def _forbid_resizing(storage: Any) -> bool:
    """For good. Only `Tensor.numpy()` does this in place, so it fails where NumPy is missing."""
    if storage.resizable():
        torch = sys.modules["torch"]
        # An active mesh must not make this tensor a distributed one.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            alias = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            with contextlib.suppress(RuntimeError):
                alias.numpy()
    return not storage.resizable()


_pins: weakref.WeakKeyDictionary[Any, _StoragePin] = weakref.WeakKeyDictionary()
_pinning = threading.RLock()  # Reentrant, since a garbage collection can give a pin back.


def _renew_lock() -> None:
    global _pinning
    _pinning = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
