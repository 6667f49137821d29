"""Where the bytes of a tensor, an array or a buffer lie, and keeping them there."""

import contextlib
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Buffer
from typing import Any

from viceroy._native import rdma as native
from viceroy._runtime import pickling

type Plain = tuple[int, int, int, int, bool, native.Allocation | None]


class Memory:
    """The bytes of `value`, as they lie now. `role` names it in errors."""

    __slots__ = ("address", "dimensions", "gpu", "size", "source", "storage", "writable")

    def __init__(self, value: Any, role: str) -> None:
        self.gpu = native.HOST
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            _check_tensor(torch, value, role)
            self.source, self.storage = value, value.untyped_storage()
            self.address, self.size, self.dimensions = value.data_ptr(), value.nbytes, value.ndim
            self.writable = True
            if value.is_cuda:
                self.gpu = value.device.index
        else:
            self.source = view = _view_of(value, role)
            self.address, self.size = native.address_of(view), view.nbytes
            self.dimensions, self.writable = view.ndim, not view.readonly
            self.storage = _storage_under(torch, view, role) if torch and self.size else None

    def _bytes(self, size: int) -> Any:
        if isinstance(self.source, memoryview):
            return pickle.PickleBuffer(self.source).raw()[:size]
        storage, torch = self.source.untyped_storage(), sys.modules["torch"]
        empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
        return empty.set_(storage, self.address - storage.data_ptr(), (size,))

    def read(self, size: int) -> Buffer:
        """The first bytes. They are copied only off a GPU."""
        start = self._bytes(size)
        if isinstance(start, memoryview):
            return start
        start = start.cpu()
        return pickling._bytes_of(start.untyped_storage())[start.storage_offset() :][:size]

    def write(self, data: bytearray) -> None:
        start = self._bytes(len(data))
        if isinstance(start, memoryview):
            start[:] = data
        else:
            start.copy_(sys.modules["torch"].frombuffer(data, dtype=start.dtype))


def _check_tensor(torch: Any, tensor: Any, role: str) -> None:
    if hasattr(tensor, "_local_tensor"):
        raise ValueError(f"{role} is a DTensor; pass its .to_local()")
    if isinstance(tensor, getattr(sys.modules.get("viceroy.tensor._tensor"), "Tensor", ())):
        raise ValueError(
            f"{role} is a distributed tensor, whose memory is on the ranks of its mesh; use it "
            "there, in a remote function, or fetch one rank's with inspect(tensor)"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError(f"{role} is a sparse or nested tensor; only dense ones can be transferred")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{role} is on {tensor.device}; only CPU and CUDA memory is supported")
    if not tensor.is_contiguous():
        raise ValueError(
            f"{role} is not contiguous (shape {tuple(tensor.shape)}, strides {tensor.stride()}); "
            "pass a .contiguous() copy"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{role} is a lazy conjugate or negation; resolve it first")
    end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes
    if tensor.nbytes and (not tensor.data_ptr() or tensor.untyped_storage().nbytes() < end):
        raise ValueError(f"{role} has no memory: its storage was freed or shrunk")


def _view_of(value: Any, role: str) -> memoryview:
    try:
        view = memoryview(value)
    except TypeError:
        raise ValueError(
            f"{role} is of type {type(value).__name__}; pass a tensor, a NumPy array or an object "
            "with the buffer protocol"
        ) from None
    if not view.c_contiguous:
        raise ValueError(f"{role} is not contiguous (shape {view.shape}, strides {view.strides})")
    # Between colons stand the names of fields.
    if any("O" in codes for codes in view.format.split(":")[::2]):
        raise ValueError(f"{role} holds Python objects, whose addresses mean nothing elsewhere")
    return view


def _storage_under(torch: Any, view: memoryview, role: str) -> Any:
    """The torch storage that a view came from, by `Tensor.numpy()`, if it did."""
    holder: Any = view
    while not isinstance(holder, torch.Tensor):
        if isinstance(holder, memoryview):
            holder = holder.obj
        elif hasattr(holder, "base") and hasattr(holder, "__array_interface__"):
            holder = holder.base
        else:
            return None
    storage = holder.untyped_storage()
    if not 0 <= native.address_of(view) - storage.data_ptr() <= storage.nbytes() - view.nbytes:
        raise ValueError(
            f"{role} is a view of a tensor that has since moved, as by share_memory_(); "
            "call .numpy() again"
        )
    return storage


class Pinned:
    """Keeps memory in place for as long as it lives. What a card has registered of it stays cached
    afterwards, if we shall hear of its freeing beforehand: so for tensors and NumPy's arrays."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._stream = 0
        self._storage, self._pin = memory.storage, None
        if self._storage is None:
            self._allocation = _arrays.get(id(_array_under(memory.source))) or native.Allocation()
            return
        if memory.gpu != native.HOST:
            self._stream = sys.modules["torch"].cuda.current_stream(memory.gpu).cuda_stream
        self._pin = _StoragePin.take(self._storage)
        movable = memory.gpu == native.HOST and self._storage.resizable()
        self._allocation = native.Allocation() if movable else self._pin.allocation

    def plain(self, size: int) -> Plain:
        memory = self._memory
        return memory.address, size, memory.gpu, self._stream, memory.writable, self._allocation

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


class _StoragePin:
    """Holding a torch storage does not hold its memory: `resize_` and `share_memory_` free that. So
    while it is in use we own the memory, and the storage has an alias that cannot be resized."""

    def __init__(self, address: int) -> None:
        self.allocation = native.Allocation()
        self._address = address
        self._users = 0
        self._owner: Any = None

    @staticmethod
    def take(storage: Any) -> "_StoragePin":
        with _pinning:
            pin = _pins.get(storage)
            if pin is None or pin._address != storage.data_ptr():
                pin = _pins[storage] = _StoragePin(storage.data_ptr())
            pin._users += 1
            # torch knows shared memory by its owner, so an alias would no longer count as shared.
            shared = storage.device.type == "cpu" and storage.is_shared()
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
