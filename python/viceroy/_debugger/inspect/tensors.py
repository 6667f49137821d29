"""Statistics of torch tensors and NumPy arrays. Neither library is imported for it."""

import ctypes
import math
import sys
from collections.abc import Iterator
from typing import Any

from viceroy import _device, _torch

#: Elements worked on at once, so that looking at a tensor does not run a full device out of memory.
_CHUNK = 1 << 22
_LISTED = 8
_LARGEST_COPY = 1 << 30  # Bytes, from a GPU whose stream waits, as for a paused peer.


def _is_a(value: object, module: str, name: str) -> bool:
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and issubclass(type(value), cls)


def is_tensor(value: object) -> bool:
    return _is_a(value, "torch", "Tensor")


def is_array(value: object) -> bool:
    return is_tensor(value) or _is_a(value, "numpy", "ndarray")


def is_module(value: object) -> bool:
    return _is_a(value, "torch.nn", "Module")


def readable(value: Any) -> Any:
    """The elements that this rank holds, as a plain tensor or array. None if reading them would
    communicate, wait or crash."""
    if not is_tensor(value):
        return value
    torch = sys.modules["torch"]
    tensor = _torch.local_shard(value)
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    if tensor.layout != torch.strided:
        return None
    # FSDP frees a parameter's storage and leaves its shape.
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        return None
    try:
        if not _device.is_behind(tensor):
            return tensor.detach()
    except RuntimeError:  # Its GPU has failed, or is capturing a graph.
        return None
    is_small = _device.span_of(tensor) * tensor.itemsize <= _LARGEST_COPY
    return _device.to_host(tensor) if is_small else None


def _chunks(array: Any) -> Iterator[Any]:
    """Views that cover `array` in row-major order."""
    count = math.prod(array.shape)
    if count <= _CHUNK:
        if count:
            yield array
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        yield from _chunks(array[: len(array) // 2])
        yield from _chunks(array[len(array) // 2 :])


def _statistics(array: Any) -> str:
    library = sys.modules["torch" if is_tensor(array) else "numpy"]
    low, high, nans, infinities = math.inf, -math.inf, 0, 0
    for chunk in _chunks(array):
        if "complex" in str(chunk.dtype):
            chunk = abs(chunk)
        elif "float8" in str(chunk.dtype):
            chunk = chunk.float()
        ends = chunk.min().item(), chunk.max().item()
        if not all(map(math.isfinite, ends)):
            nans += int(library.isnan(chunk).sum())
            infinities += int(library.isinf(chunk).sum())
            chunk = chunk[library.isfinite(chunk)]
            ends = (chunk.min().item(), chunk.max().item()) if len(chunk) else (low, high)
        low, high = min(low, ends[0]), max(high, ends[1])
    span = f"min={_number(low)}, max={_number(high)}, " if low <= high else ""
    return f"{span}nan={nans}, inf={infinities}"


def _number(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_number, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)[:40]


def describe(value: Any) -> str:
    """Such as "Tensor(shape=(8, 64), dtype=float32, device=cpu, min=-2, max=3, nan=1, inf=0)"."""
    array = readable(value)
    shape = "nested" if getattr(value, "is_nested", False) else tuple(value.shape)
    parts = [f"shape={shape}", f"dtype={str(value.dtype).removeprefix('torch.')}"]
    if is_tensor(value):
        parts.append(f"device={value.device}")
    if hasattr(value, "placements"):
        shard = _torch.local_shard(value)
        parts.append(f"placements={value.placements}, local shard={tuple(shard.shape)}")
    if array is None:
        parts.append("elements not read")
    else:
        if math.prod(array.shape) <= _LISTED and math.prod(filter(None, array.shape)) <= _LISTED:
            parts.insert(0, _number(array.tolist()))
        if math.prod(array.shape) != 1 and (is_tensor(array) or array.dtype.kind in "biufc"):
            try:
                parts.append(_statistics(array))
            except (RuntimeError, TypeError):
                parts.append("no statistics for this dtype")
        if getattr(value, "is_cuda", False) and array.is_cpu:
            parts.append("read while its GPU still has work queued")
    return f"{type(value).__name__}({', '.join(parts)})"


def contents(value: Any) -> Iterator[bytes]:
    """Its type, shape and elements, a piece at a time."""
    yield f"{value.dtype}{tuple(value.shape)}".encode()
    if getattr(value, "is_sparse", False):
        yield from contents(value.coalesce().indices())
        value = value.coalesce().values()
    if (array := readable(value)) is None:
        raise ValueError(f"the elements of {describe(value)} cannot be compared")
    for chunk in _chunks(array):
        if is_tensor(chunk):
            dense = chunk.cpu().resolve_conj().resolve_neg().contiguous()
            yield ctypes.string_at(dense.data_ptr(), dense.nbytes)
        else:
            yield repr(chunk.tolist()).encode() if chunk.dtype.hasobject else chunk.tobytes()


def portable(value: Any, limit: int) -> Any:
    """A copy in host memory without the rest of a view's storage, or None if it is too large."""
    array = readable(value)
    if array is None or array.nbytes > limit or hasattr(value, "placements"):
        return None
    return array.to("cpu", copy=True) if is_tensor(array) else array
