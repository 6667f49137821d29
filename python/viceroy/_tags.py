"""Stable names for Viceroy's own classes and functions, which the pickles in a trace refer to.

A tag is `module:name` as it was first released, and is all that a trace ever holds. Code is free to
move: give it a row here, or change its row if it has one.
"""

import importlib
import io
import pickle
from collections.abc import Buffer, Iterable
from operator import attrgetter
from types import FunctionType
from typing import Any

#: Where each tag is now, for those that have moved. A module's row serves all of its names, and a
#: row for `module:name` comes before it.
_HOMES = {
    "viceroy.replay.anchors": "viceroy.replay._state.anchors",
    "viceroy.replay.checkpoint": "viceroy.replay._state.checkpoint",
    "viceroy.replay.checkpoint:_anchor": "viceroy.replay._state.checkpoint:anchor",
    "viceroy.replay.checkpoint:_refill": "viceroy.replay._state.checkpoint:refill",
    "viceroy.replay.frames": "viceroy.replay._state.frames",
    "viceroy.replay.launch": "viceroy.replay._play.launch",
    "viceroy.replay.manifest": "viceroy.replay._format.manifest",
    "viceroy.replay.peers": "viceroy.replay._inputs.peers",
    "viceroy.replay.result": "viceroy.replay._format.result",
    "viceroy.replay.saving": "viceroy.replay._record.saving",
    "viceroy.replay.tape": "viceroy.replay._format.tape",
    "viceroy.replay.taps": "viceroy.replay._inputs.taps",
    "viceroy.replay.tensors": "viceroy.replay._format.tensors",
    "viceroy.replay.training": "viceroy.replay._inputs.training",
    "viceroy.replay.values": "viceroy.replay._format.values",
}
_TAGS = {home: tag for tag, home in _HOMES.items()}


def _translate(table: dict[str, str], module: str, name: str) -> str:
    return table.get(f"{module}:{name}") or f"{table.get(module, module)}:{name}"


def resolve(tag: str) -> Any:
    """Traces name this function, so it alone must stay where it is."""
    module, _, name = _translate(_HOMES, *tag.split(":")).partition(":")
    return attrgetter(name)(importlib.import_module(module))


def reduce(value: Any) -> tuple[Any, ...] | None:
    """For `Pickler.reducer_override`. None for what is not ours, or is its own tag."""
    if type(value) is not FunctionType and not issubclass(type(value), type):
        return None
    module, name = str(value.__module__), value.__qualname__
    if not module.startswith("viceroy.") or "<" in name:  # What is local is pickled by value.
        return None
    tag = _translate(_TAGS, module, name)
    return None if tag == f"{module}:{name}" else (resolve, (tag,))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("viceroy."):
            return resolve(f"{module}:{name}")
        return super().find_class(module, name)

    def persistent_load(self, loaded: Any) -> Any:
        """Only a persistent id can stand for a list or a dict. Ours unpickle as the value."""
        return loaded


def loads(data: Buffer, *, buffers: Iterable[Any] = ()) -> Any:
    """Unpickles anything from a trace, of any release."""
    return _Unpickler(io.BytesIO(data), buffers=buffers).load()
