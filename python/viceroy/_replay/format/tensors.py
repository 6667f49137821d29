"""Tensors as bytes. Nothing here imports torch: a tensor can exist only once it is imported."""

import contextlib
import mmap
import pickle
import sys
import threading
from collections.abc import Buffer, Callable, Iterator
from typing import Any

from viceroy import _device, _torch
from viceroy._native import trace as native

local = _torch.local_shard

_SAMPLE_BYTES = 64  # Of a tensor on a GPU.


class _Copier(threading.local):
    copy: Callable[[Any], Buffer] | None = None


_copier = _Copier()


def is_tensor(value: object) -> bool:
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_class is not None and issubclass(type(value), tensor_class)


def is_array(value: object) -> bool:
    array_class = getattr(sys.modules.get("numpy"), "ndarray", None)
    return array_class is not None and issubclass(type(value), array_class)


def is_large_mapping(value: Any) -> bool:
    """An array over a file, which nobody may read but the program."""
    if not is_array(value) or value.nbytes <= 1 << 20:
        return False
    while is_array(value) or type(value) is memoryview:
        value = value.base if is_array(value) else value.obj
    return isinstance(value, mmap.mmap)


def is_plain(tensor: Any) -> bool:
    """Whether its dtype, shape and bytes say all about it."""
    torch = sys.modules["torch"]
    return (
        (type(tensor) is torch.Tensor or issubclass(type(tensor), torch.nn.Parameter))
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
        # FSDP frees the storage of the parameters that it has gathered.
        and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)
    )


def lies_in_a_row(tensor: Any) -> bool:
    """Whether host memory has its elements in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


class Bytes:
    """A buffer over a tensor's elements in row-major order; no copy if they already lie so.

    `Tensor.numpy` would do the same, but then forbids resizing the tensor for ever.
    """

    def __init__(self, tensor: Any) -> None:
        if not lies_in_a_row(tensor):
            tensor = _device.to_host(tensor).resolve_conj().resolve_neg().contiguous()
        self._tensor = tensor

    def __buffer__(self, flags: int) -> memoryview:
        tensor = self._tensor
        return native.memory_at(tensor.data_ptr(), tensor.nbytes) if tensor.nbytes else _EMPTY


_EMPTY = memoryview(b"")


@contextlib.contextmanager
def copied_by(copy: Callable[[Any], Buffer]) -> Iterator[None]:
    """On this thread, pickles hold what `copy` gives in place of a GPU tensor's bytes."""
    before, _copier.copy = _copier.copy, copy
    try:
        yield
    finally:
        _copier.copy = before


def buffer_of(tensor: Any) -> pickle.PickleBuffer:
    if _copier.copy and tensor.is_cuda:
        return pickle.PickleBuffer(_copier.copy(tensor))
    return pickle.PickleBuffer(memoryview(Bytes(tensor)))


def fill(tensor: Any, data: Buffer) -> None:
    """Overwrites a tensor with what `Bytes` gave for one of its shape and dtype."""
    if tensor.numel():
        flat = sys.modules["torch"].frombuffer(bytearray(data), dtype=tensor.dtype)
        tensor.data.copy_(flat.view(tensor.shape))


def reduce(tensor: Any) -> Any:
    """For `Pickler.reducer_override`: the tensor's value, without its graph or its gradient."""
    if local(tensor) is not tensor:
        layout = (tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())
        return rebuild_sharded, (local(tensor), *layout, tensor.requires_grad and tensor.is_leaf)
    if not is_plain(tensor):
        return NotImplemented
    return rebuild, (buffer_of(tensor), *layout_of(tensor))


def layout_of(tensor: Any) -> tuple[Any, ...]:
    """What `rebuild` takes of a plain tensor, after its bytes."""
    torch = sys.modules["torch"]
    # Strides decide the order in which later operators add, and so their last bits.
    dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
    layout = (tensor.dtype, tuple(tensor.shape), dense.stride(), str(tensor.device))
    return *layout, tensor.requires_grad and tensor.is_leaf, isinstance(tensor, torch.nn.Parameter)


def rebuild(
    data: Buffer | None,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    device: str,
    trainable: bool,
    parameter: bool,
) -> Any:
    import torch

    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    tensor.zero_() if data is None else fill(tensor, data)
    return torch.nn.Parameter(tensor, trainable) if parameter else tensor.requires_grad_(trainable)


def rebuild_sharded(
    shard: Any, mesh: Any, placements: Any, shape: Any, strides: Any, trainable: bool
) -> Any:
    from torch.distributed.tensor import DTensor

    whole = DTensor.from_local(shard.detach(), mesh, placements, shape=shape, stride=strides)
    return whole.requires_grad_(trainable)


def sample_of(tensor: Any) -> int:
    """0 for a GPU's, which could not be read without waiting for the device."""
    return native.hash_sample(*sampled_span(tensor)) if tensor.is_cpu else 0


def sampled_span(tensor: Any) -> tuple[int, int]:
    """The address and the size of the host memory that its sample is taken from."""
    if not tensor.is_cpu:
        return 0, 0
    within = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
    return tensor.data_ptr(), min(tensor.nbytes, within)


def middle_bytes(tensor: Any) -> Any:
    """A view of a few, which serve as the sample of a tensor on a GPU."""
    torch, size = sys.modules["torch"], _device.span_of(tensor) * tensor.itemsize
    count = min(size, _SAMPLE_BYTES)
    start = tensor.storage_offset() * tensor.itemsize + (size - count) // 2
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), start, (count,), (1,))


def sample_from(middle: Buffer) -> int:
    return native.hash(middle)
