"""The large values of a trace, as a replay sees them: files in its scratch folder.

A record names such a value by a key. One that was not saved is served as a placeholder, and what
depends on it is not held against the replay.
"""

import os
import sys
from pathlib import Path
from typing import Any

from viceroy._native import trace as native
from viceroy._replay.format import tensors

_PIECE = 32 << 20

_paths: dict[str, str] = {}
#: The keys that were asked for, and are not in the trace.
missed: list[str] = []
#: The storages that hold something else than they did on the rank, by their addresses.
_placeholders: dict[int, Any] = {}


def unpack(pieces: Any, folder: Path) -> None:
    """`pieces` gives a key and its next bytes."""
    folder.mkdir(exist_ok=True)
    for key, data in pieces:
        with open(_paths.setdefault(key, str(folder / str(len(_paths)))), "ab") as file:
            file.write(data)


def forget_placeholders() -> None:
    missed.clear()
    _placeholders.clear()


def keys_starting(prefix: str) -> list[str]:
    return [key for key in _paths if key.startswith(prefix)]


def path_of(key: str) -> str | None:
    return _paths.get(key)


def read(key: str) -> bytes | None:
    if key not in _paths:
        missed.append(key)
        return None
    return Path(_paths[key]).read_bytes()


def fill(tensor: Any, key: str) -> bool:
    """Overwrites a plain tensor. False, and it is a placeholder, if the trace lacks the bytes."""
    if key not in _paths or os.path.getsize(_paths[key]) != tensor.nbytes:
        missed.append(key)
        note_placeholder(tensor)
        return False
    direct = tensor.is_cpu and tensor.is_contiguous()
    target = tensor if direct else sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype)
    with open(_paths[key], "rb") as file:
        for start in range(0, tensor.nbytes, _PIECE):
            size = min(_PIECE, tensor.nbytes - start)
            file.readinto(native.memory_at(target.data_ptr() + start, size))
    if not direct:
        tensor.data.copy_(target)
    return True


def note_placeholder(tensor: Any) -> None:
    if tensors.is_plain(tensor := tensors.local(tensor)):
        storage = tensor.untyped_storage()
        _placeholders[storage.data_ptr()] = storage


def is_placeholder(tensor: Any) -> bool:
    return (
        bool(_placeholders)
        and tensors.is_plain(tensor := tensors.local(tensor))
        and tensor.untyped_storage().data_ptr() in _placeholders
    )


def rebuild_tensor(key: str | None, *layout: Any) -> Any:
    """As `tensors.rebuild`. With no key, it was known that nothing would need the bytes."""
    tensor = tensors.rebuild(None, *layout)
    fill(tensor, key) if key else note_placeholder(tensor)
    return tensor
