"""Keeping memory where it is, while peers or a card may touch it."""

import ctypes
import functools
import mmap
import os
import sys
import threading
import weakref
from typing import Any

from viceroy._native import rdma as native
from viceroy.rdma import _storages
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
            self._allocation = _arrays.get(id(memory.owner)) or native.Allocation()
            return
        if memory.gpu != native.HOST:
            self._stream = sys.modules["torch"].cuda.current_stream(memory.gpu).cuda_stream
        # `share_memory_` leaves a GPU's memory where it is, and what is shared already.
        stays = self._storage.device.type != "cpu" or self._storage.is_shared()
        if stays and lent and memory.gpu == native.HOST:
            self._second = _SecondMapping.of(memory)
            stays = self._second is not None
        self._pin = _StoragePin.take(self._storage, stays)
        self._allocation = self._pin.allocation

    def plain(self, size: int) -> Plain:
        memory = self._memory
        address = self._second.address if self._second else memory.address
        return address, size, memory.gpu, self._stream, memory.writable, self._allocation

    def __del__(self) -> None:
        allocation = vars(self).pop("_allocation", None)  # It must end before the memory can.
        if self._pin is not None:
            self._pin.give_back(self._storage)
        elif allocation is not None and allocation.registered:
            array = self._memory.owner
            # NumPy refuses to resize an array that has a weak reference.
            if _is_array_with_own_data(array) and id(array) not in _arrays:
                _arrays[id(array)] = allocation
                weakref.finalize(array, _arrays.pop, id(array), None)


_arrays: dict[int, native.Allocation] = {}


def _is_array_with_own_data(value: Any) -> bool:
    numpy: Any = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray) and bool(value.flags.owndata)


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
    while it is in use the storage cannot be resized, and if it could move, we take its deleter.

    Other storages keep theirs, since torch knows by the deleter what is shared memory, and whether
    `record_stream` applies."""

    def __init__(self, address: int) -> None:
        self.allocation = native.Allocation()
        self._address = address
        self._users = 0
        self._was_resizable = False
        self._owner: Any = None

    @staticmethod
    def take(storage: Any, stays: bool) -> "_StoragePin":
        with _pinning:
            fields, pin = _storages.fields_of(storage), _pins.get(storage)
            if pin is None or pin._address != storage.data_ptr():
                pin = _pins[storage] = _StoragePin(storage.data_ptr())
            pin._users += 1
            pin._was_resizable |= fields.resizable
            fields.resizable = False
            if pin._owner is None and not stays:
                pin._owner = _storages.alias_of(storage)
                _swap_deleters(storage, pin._owner)
            return pin

    def give_back(self, storage: Any) -> None:
        with _pinning:
            self._users -= 1
            # CUDA can tell us whether memory is still what was registered. The host cannot.
            if self._users or (self.allocation.registered and storage.device.type == "cpu"):
                return
            if storage.data_ptr() == self._address:
                if self._owner is not None:
                    _swap_deleters(storage, self._owner)
                _storages.fields_of(storage).resizable = self._was_resizable
            self._owner, self._was_resizable = None, False

    def __del__(self) -> None:
        del self.allocation  # Before the memory.


def _swap_deleters(storage: Any, alias: Any) -> None:
    one, other = _storages.fields_of(storage), _storages.fields_of(alias)
    one.deleter, other.deleter = other.deleter, one.deleter
    one.context, other.context = other.context, one.context


_pins: weakref.WeakKeyDictionary[Any, _StoragePin] = weakref.WeakKeyDictionary()
_pinning = threading.RLock()  # Reentrant, since a garbage collection can give a pin back.


def _renew_lock() -> None:
    global _pinning
    _pinning = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
