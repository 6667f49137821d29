"""Digests: small plain-data stand-ins for values, equal between runs that computed the same.

A pickle will not do, since it differs with object identity and addresses. A digest is a scalar, a
short text, or a tuple that starts with its form:

    ("text", length, start, hash)
    ("array", dtype, shape, sum, norm, hash)
    ("items", type name, length, digests of the first and last few, hash of all or None)
    ("object", type name)
"""

import dataclasses
import enum
import itertools
import marshal
import math
import re
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from viceroy import _device
from viceroy._native import trace as native
from viceroy._native.collective_writer import digest_of_floats
from viceroy._replay.format import tensors

type Digest = Any
#: Applied to texts first. A replay puts paths back as the rank saw them.
type Rewrite = Callable[[bytes], bytes]

_EXACT = frozenset({type(None), bool, int, float, complex})
_LONGEST_TEXT = 200
_ITEMS_AT_EACH_END = 16
_DEEPEST = 4
_MOST_VALUES = 2000
_MOST_ELEMENTS = 1 << 18
_ADDRESS = re.compile(r"0x[0-9a-f]{8,}")
_HIDDEN = re.compile(r"\*{4,}")
_NUMBER = re.compile(r"-?\d+\.\d*(?:e[-+]?\d+)?")

#: Relative, for a trace from a GPU or another kind of CPU.
TOLERANCE = 1e-3


def encode(digest: Digest) -> bytes:
    return marshal.dumps(digest, native.DIGEST_VERSION)


def decode(data: bytes) -> Digest:
    return marshal.loads(data)


def of(value: object, rewrite: Rewrite = bytes, waits: bool = True) -> Digest:
    """Unless it `waits`, it does not read a tensor whose GPU is behind."""
    return value if type(value) in _EXACT else _Digester(rewrite, waits).visit(value, 0)


class _Digester:
    def __init__(self, rewrite: Rewrite, waits: bool) -> None:
        self._rewrite, self._waits = rewrite, waits
        self._left = _MOST_VALUES

    def visit(self, value: Any, depth: int) -> Digest:
        cls = type(value)
        self._left -= 1
        if cls in _EXACT:
            return value
        if cls is str:
            return self._text(value.encode(errors="backslashreplace"))
        if cls is bytes or cls is bytearray:
            return self._text(bytes(value))
        if depth < _DEEPEST and self._left > 0:
            if issubclass(cls, list | tuple | deque):
                return self._items(cls, list(value), depth)
            if issubclass(cls, dict):
                return self._items(cls, list(value.items()), depth - 1)
            if issubclass(cls, set | frozenset) and set(map(type, value)) <= {int, str}:
                return self._items(cls, sorted(value, key=repr), depth)
            if dataclasses.is_dataclass(cls):
                fields = [getattr(value, each.name, None) for each in dataclasses.fields(cls)]
                return self._items(cls, fields, depth)
        if tensors.is_tensor(value):
            if not self._waits and _device.is_behind(value):
                return ("object", f"{cls.__name__}, not read: its GPU is still waiting")
            return of_tensor(value, _MOST_ELEMENTS)
        if issubclass(cls, enum.Enum):
            return f"{cls.__name__}.{value.name}"
        if tensors.is_large_mapping(value):
            return ("object", cls.__name__)
        if cls.__module__ == "numpy" and cls.__name__ != "dtype" and hasattr(cls, "tobytes"):
            return _of_array(value)
        return ("object", cls.__name__)

    def _text(self, data: bytes) -> Digest:
        data = self._rewrite(data)
        start = data[:_LONGEST_TEXT].decode(errors="backslashreplace")
        if len(data) <= _LONGEST_TEXT:
            return start
        return ("text", len(data), start, hash_of_text(data))

    def _items(self, cls: type, items: list[Any], depth: int) -> Digest:
        shown, whole = items, None
        if len(items) > 2 * _ITEMS_AT_EACH_END:
            shown = items[:_ITEMS_AT_EACH_END] + items[-_ITEMS_AT_EACH_END:]
            if set(map(type, items)) <= {int, float, str, bool}:
                whole = hash_of_text(self._rewrite(encode(items)))
        digests = [self.visit(item, depth + 1) for item in shown]
        return ("items", cls.__name__, len(items), digests, whole)


def hash_of_text(data: bytes) -> int:
    """0, which equals any, if it holds what may be a secret's asterisks."""
    return 0 if b"****" in data else native.hash(data)


def _same_hash(expected: int | None, got: int | None) -> bool:
    return expected == got or 0 in (expected, got)


def of_tensor(tensor: Any, most: int = sys.maxsize) -> Digest:
    """Of `most` elements at even spaces, if it has more."""
    tensor = tensors.local(tensor)
    if not tensors.is_plain(tensor):
        return ("object", type(tensor).__name__)
    if found := digest_of_floats(tensor, most, False):
        return found
    return of_sample(evenly_spaced(tensor, most).contiguous().cpu(), tuple(tensor.shape))


def evenly_spaced(tensor: Any, most: int) -> Any:
    flat = tensor.detach().reshape(-1)
    return flat if len(flat) <= most else flat[:: len(flat) // most + 1]


def of_sample(flat: Any, shape: tuple[int, ...]) -> Digest:
    """Of a tensor of this shape, from the elements that `evenly_spaced` chose, on the host."""
    torch = sys.modules["torch"]
    numbers = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
    if numbers.dtype is not torch.float64:
        numbers = numbers.float()
    total, norm = numbers.sum().item(), math.sqrt(numbers.dot(numbers).item())
    dtype = str(flat.dtype).removeprefix("torch.")
    return ("array", dtype, shape, total, norm, native.hash(tensors.Bytes(flat)))


def of_whole(array: Any) -> Digest:
    """Of every element of an array or a plain tensor, with little memory beside it."""
    is_tensor = tensors.is_tensor(array)
    of_part = of_tensor if is_tensor else _of_array
    if math.prod(array.shape) <= _MOST_ELEMENTS:
        return of_part(array)
    if is_tensor and (found := digest_of_floats(array, sys.maxsize, False)):
        return found
    rows = max(_MOST_ELEMENTS * len(array) // math.prod(array.shape), 1)
    array = array.detach() if is_tensor else array.view(sys.modules["numpy"].ndarray)
    parts = [
        of_whole(array[at : at + rows] if rows > 1 else array[at])
        for at in range(0, len(array), rows)
    ]
    if not is_array(parts[0]):
        return parts[0]
    total, norm = sum(part[3] for part in parts), math.hypot(*(part[4] for part in parts))
    checksum = native.hash(encode([part[5] for part in parts]))
    return ("array", parts[0][1], tuple(array.shape), total, norm, checksum)


def of_first(tensor: Any, most: int) -> Digest:
    """Of the first elements of a plain tensor."""
    return digest_of_floats(tensor, most, True) or of_tensor(tensor.detach().reshape(-1)[:most])


def _of_array(array: Any) -> Digest:
    numpy = sys.modules["numpy"]
    if array.dtype.kind not in "biuf":
        return ("object", f"{array.dtype} array")
    if not array.shape and array.itemsize <= 8:
        return array.item()
    flat = numpy.ravel(array)
    flat = flat if len(flat) <= _MOST_ELEMENTS else flat[:: len(flat) // _MOST_ELEMENTS + 1]
    with numpy.errstate(all="ignore"):
        numbers = flat.astype(float, copy=False)
        total, norm = float(numbers.sum()), math.sqrt(numpy.einsum("i,i", numbers, numbers))
    checksum = native.hash(numpy.ascontiguousarray(flat))
    return ("array", str(array.dtype), array.shape, total, norm, checksum)


def is_array(digest: Digest) -> bool:
    return isinstance(digest, tuple) and digest[0] == "array"


def is_finite(digest: Digest) -> bool:
    return not is_array(digest) or math.isfinite(digest[3])


def same_text(expected: str, got: str, tolerance: float) -> bool:
    """Addresses never repeat, printed numbers get the tolerance too, and asterisks stand for a
    secret or for what was made from one."""
    expected, got = _ADDRESS.sub("0x", expected), _ADDRESS.sub("0x", got)
    if expected != got and 1 < len(parts := _HIDDEN.split(expected)) < 8:
        return re.fullmatch(r"\S*".join(map(re.escape, parts)), got) is not None
    if expected == got or not tolerance:
        return expected == got
    pairs = zip(_NUMBER.findall(expected), _NUMBER.findall(got), strict=False)
    return _NUMBER.sub("#", expected) == _NUMBER.sub("#", got) and all(
        _close(float(one), float(other), tolerance) for one, other in pairs
    )


def _close(expected: float, got: float, tolerance: float, scale: float = 1e-3) -> bool:
    if math.isnan(expected) or math.isnan(got):
        return math.isnan(expected) and math.isnan(got)
    return math.isclose(expected, got, rel_tol=tolerance, abs_tol=tolerance * scale)


def difference(expected: Digest, got: Digest, tolerance: float) -> tuple[Digest, Digest] | None:
    """The innermost pair that differs. With no tolerance, every bit counts."""
    if type(expected) is not type(got):
        return expected, got
    if isinstance(expected, float):
        same = _close(expected, got, tolerance)
    elif isinstance(expected, str):
        same = same_text(expected, got, tolerance)
    elif not isinstance(expected, tuple):
        same = encode(expected) == encode(got)
    elif expected[0] == "text" == got[0]:
        same = expected[1] == got[1] and _same_hash(expected[3], got[3])
    elif expected[:3] != got[:3]:
        same = False
    elif expected[0] == "items":
        for pair in zip(expected[3], got[3], strict=False):
            if found := difference(*pair, tolerance):
                return found
        same = bool(tolerance) or _same_hash(expected[4], got[4])
    elif expected[0] == "array" and tolerance and "float" in expected[1]:
        # A sum can cancel to nothing, so its error is judged against the norm.
        scale = expected[4] if math.isfinite(expected[4]) else 0
        same = _close(expected[4], got[4], tolerance) and _close(
            expected[3], got[3], tolerance, max(scale, 1e-3)
        )
    else:
        same = expected[-1] == got[-1]
    return None if same else (expected, got)


def show(digest: Digest) -> str:
    match digest:
        case ("text", length, start, checksum):
            return f"{start[:60]!r}... ({length} bytes, hash {checksum:016x})"
        case ("array", dtype, shape, total, norm, checksum):
            return f"{dtype}{list(shape)} (sum {total:.9g}, norm {norm:.9g}, hash {checksum:016x})"
        case ("items", name, length, items, checksum):
            first = ", ".join(map(show, itertools.islice(items, 4))) + ", ..." * (length > 4)
            return f"{name}[{first}]" + (f" (hash {checksum:016x})" if checksum else "")
        case ("object", name) | ("fields", name, *_):
            return f"<{name}>"
        case ("skipped",):
            return "..."
    return repr(digest)
