"""Turns values into payloads and back."""

import ctypes
import io
import pickle
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import cloudpickle

from viceroy import _tags, _torch
from viceroy._features import TENSOR_MESSAGES
from viceroy._native.payload import fill_new_memory
from viceroy._runtime.code import sources
from viceroy._runtime.messages.wire import Payload as Payload

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_NONE = pickle.dumps(None, 5)
_NO_ARGUMENTS = pickle.dumps(((), {}), 5)
_FILENAME = 10  # Its place among the arguments of `CodeType`.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            return sources.reduce_code(value)
        if tagged := _tags.reduce(value):  # A recorded actor's trace holds the pickle as it is.
            return tagged
        if kind.__name__ == "TypedStorage" and kind.__module__ == "torch.storage":
            return _reduce_storage(value)
        if kind.__name__ == "memory_format" and kind.__module__ == "torch":
            # torch's own way names whichever module is first found to have imported torch.
            return _torch_attribute, (str(value).removeprefix("torch."),)
        return super().reducer_override(value)


def reduce_code(code: CodeType) -> Any:
    """For other picklers, which send no source. cloudpickle 3.1.3 would drop the file's name, by
    which tracebacks, breakpoints and edits find the code."""
    rebuild, arguments = cloudpickle.Pickler.dispatch_table[CodeType](code)
    # A copy of the name, so that the pickle does not depend on which strings are shared.
    return rebuild, (*arguments[:_FILENAME], "".join(code.co_filename), *arguments[_FILENAME + 1 :])


def _torch_attribute(name: str) -> Any:
    import torch

    return getattr(torch, name)


def _reduce_storage(storage: Any) -> Any:
    """Sends a CPU tensor's memory as a buffer. torch's own way copies it three times."""
    if not _torch.supports(TENSOR_MESSAGES):
        return NotImplemented
    untyped = _torch.storage.untyped(storage)
    if untyped.device.type != "cpu" or untyped.nbytes() == 0:
        return NotImplemented
    return _load_storage, (pickle.PickleBuffer(_bytes_of(untyped)), storage.dtype)


def _bytes_of(untyped: Any) -> memoryview:
    memory = (ctypes.c_char * untyped.nbytes()).from_address(untyped.data_ptr())
    memory.owner = untyped
    return memoryview(memory).cast("B")


def _load_storage(buffer: Any, dtype: Any) -> Any:
    import torch

    # A copy, since storage that torch does not own cannot be resized, as FSDP and `out=` do.
    untyped = torch.UntypedStorage(memoryview(buffer).nbytes, device="cpu")
    fill_new_memory(untyped.data_ptr(), buffer)
    return _torch.typed_storage(untyped, dtype)


def dumps(value: Any) -> Payload:
    """The buffers are views of `value`. Sending the payload copies them."""
    if type(value) in _PLAIN:
        return _NONE if value is None else pickle.dumps(value, 5), []
    file = io.BytesIO()
    buffers: list[Any] = []
    _Pickler(file, 5, buffer_callback=buffers.append).dump(value)
    return file.getvalue(), buffers


def dumps_whole(value: Any) -> bytes:
    """One pickle, with no buffers beside it."""
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return file.getvalue()


def dumps_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], call: str) -> Payload:
    if not args and not kwargs:
        return _NO_ARGUMENTS, []
    if _PLAIN.issuperset(map(type, args)) and (
        not kwargs or _PLAIN.issuperset(map(type, kwargs.values()))
    ):
        return pickle.dumps((args, kwargs), 5), []
    try:
        return dumps((args, kwargs))
    except Exception as error:
        named = [(f"argument {place + 1}", value) for place, value in enumerate(args)]
        named += [(f"argument {name!r}", value) for name, value in kwargs.items()]
        raise cannot_send(named, call, error) from None


def cannot_send(values: Iterable[tuple[str, Any]], call: str, error: Exception) -> TypeError:
    """Names the first of the described `values` that does not pickle."""
    for description, value in values:
        try:
            dumps(value)
        except Exception as cause:
            kind = "" if isinstance(value, type) else f" ({type(value).__name__})"
            return TypeError(f"{description}{kind} of {call} cannot be pickled: {cause}")
    return TypeError(f"a value of {call} cannot be pickled: {error}")


#: A replay, whose payloads may be from an earlier release, puts `_tags.loads` here.
unpickle: Callable[..., Any] = pickle.loads


def loads(payload: Payload) -> Any:
    data, buffers = payload
    if data == _NONE:
        return None
    return ((), {}) if data == _NO_ARGUMENTS else unpickle(data, buffers=buffers)


def frozen(payload: Payload) -> Payload:
    """A copy that later changes to the value do not reach."""
    return payload[0], [bytearray(pickle.PickleBuffer(each).raw()) for each in payload[1]]
