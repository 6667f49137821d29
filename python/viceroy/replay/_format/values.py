"""Python values as the fields of a record: a pickle, then its out-of-band buffers."""

import io
import pickle
from collections.abc import Buffer, Sequence
from typing import Any

import cloudpickle

from viceroy import _tags
from viceroy.replay._format import tensors

_SCALARS = (float, int, str, bytes, bool, type(None))


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Its buffers alias the tensors and arrays, so write them before those change."""

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._stream, protocol=5, buffer_callback=self._buffers.append)

    def fields(self, value: object) -> tuple[bytes, list[pickle.PickleBuffer]]:
        self.dump(value)
        return self._stream.getvalue(), self._buffers

    def reducer_override(self, value: Any) -> Any:
        if tensors.is_tensor(value):
            return tensors.reduce(value)
        if tagged := _tags.reduce(value):
            return tagged
        cls = type(value)
        if hasattr(cls, "_viceroy_reduce"):  # A DataLoader's iterator.
            return value._viceroy_reduce()
        if issubclass(cls, BaseException) and cls.__reduce__ is BaseException.__reduce__:
            # The usual way calls the constructor with `args`, which many do not accept.
            return rebuild_error, (cls, value.args), vars(value) or None
        return super().reducer_override(value)


def rebuild_error(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    if cls.__module__ == "builtins":
        return cls(*args)
    error = cls.__new__(cls)
    error.args = args
    return error


def dumps(value: object) -> tuple[bytes, Sequence[Buffer]]:
    if type(value) in _SCALARS:
        return pickle.dumps(value, 5), ()
    return Pickler().fields(value)


def loads(fields: Sequence[bytes]) -> Any:
    return _tags.loads(fields[0], buffers=[bytearray(field) for field in fields[1:]])
