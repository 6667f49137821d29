"""A checkpoint: the state of an actor's anchors and running frames, in one pickle.

One pickle keeps objects shared that were shared. Writing one never communicates, which
`state_dict` may do on a sharded model: each rank takes checkpoints at moments of its own.
"""

import collections
import contextlib
import itertools
import sys
import threading
import weakref
from collections.abc import Buffer, Collection, Sequence
from operator import itemgetter, methodcaller
from types import FrameType, FunctionType, GeneratorType
from typing import Any, NamedTuple

from viceroy import _torch
from viceroy._features import FSDP
from viceroy._replay.format import attachments, stand_ins, tensors, values
from viceroy._replay.state import frames, handles
from viceroy._replay.state.anchors import (
    Anchors,
    Namespace,
    Role,
    attributes,
    closure_of,
    has_type,
    is_data_source,
    is_module,
    is_of_a_framework,
    is_torch,
    keeps_all_in_its_dict,
    role_of,
)

MODULE_PARTS = _torch.module.parts
CONTAINERS = frozenset({list, tuple, dict, set, collections.deque, collections.OrderedDict})


class NotKept(RuntimeError):
    """A replay has used something that its checkpoint could not hold."""


class Lost:
    """Stands for an object that neither pickles nor is an anchor."""

    def __init__(self, type_name: str, frame: frames.FrameState | None = None) -> None:
        self.type_name, self.frame = type_name, frame

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise NotKept(f"the checkpoint could not keep this {self.type_name}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Lost, (self.type_name, self.frame)

    __getattr__ = __call__ = __iter__ = __next__ = __enter__ = __exit__ = __getitem__ = _refuse


def _is_distributed(module: Any) -> bool:
    return any(
        cls.__module__.startswith(("torch.distributed", "torch.nn.parallel"))
        for cls in type(module).__mro__
    )


def _saved_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        return {
            name: item
            for name, item in vars(value).items()
            if not name.startswith(("__", "_abc_"))
            and not (callable(item) or hasattr(type(item), "__get__"))
        }
    items = list(attributes(value).items())
    if isinstance(value, Namespace):
        return {name: item for name, item in items if not name.startswith("__")}
    if not (is_module(value) or is_torch(value, "optim", "Optimizer")):
        return dict(items)
    # Hooks, and the insides of DDP and FSDP, are structure that the head has built.
    items = [
        (name, item)
        for name, item in items
        if not (name.startswith("__") or (name.startswith("_") and "hook" in name))
    ]
    if is_module(value) and all(
        cls.__module__.startswith(("torch.", "abc", "typing")) for cls in type(value).__mro__[:-1]
    ):
        return {
            name: item
            for name, item in items
            if isinstance(item, int | float) or (name in MODULE_PARTS and isinstance(item, dict))
        }
    return dict(items)


def state_of(value: Any, role: Role) -> Any:
    """None if there is nothing to put back."""
    if role is Role.ATTRIBUTES:
        return _saved_attributes(value) or None
    if role is Role.STATE_DICT:
        return value.state_dict()
    if role is Role.CLOSURE:
        return closure_of(value) or None
    if role is Role.FRAME:
        frame = frames.suspended_frame(value)
        return frame and frames.capture(frame)
    if role is Role.FILE:
        with contextlib.suppress(OSError, ValueError):  # Closed, a pipe, or amid iteration.
            return value.tell() if value.readable() else None
    return None


def kind_of(value: Any) -> str:
    """If the head made an object of the same kind, a replay can make do with that one."""
    return str(value.__qualname__ if role_of(value) is Role.FRAME else type(value).__name__)


def _is_plain_proxy(cls: type) -> bool:
    """Unpickling would ask the empty object for `__setstate__`, which recurses without end."""
    is_plain = all(
        getattr(cls, name, None) is getattr(object, name, None)
        for name in ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
    )
    return is_plain and hasattr(cls, "__getattr__") and keeps_all_in_its_dict(cls)


class _Unpicklable(Exception):
    pass


class Pickler(values.Pickler):
    """A `trial` fails at the first thing that would be lost, and skips what cannot be."""

    def __init__(
        self,
        anchors: Anchors,
        limit: int = sys.maxsize,
        defer: values.Defer | None = None,
        trial: bool = False,
    ) -> None:
        super().__init__(limit, defer)
        self._anchors, self._trial = anchors, trial
        self.lost: set[str] = set()
        self.generators: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is Lost:
            return NotImplemented
        number, role = self._anchors.find(value) or (None, None)
        if tensors.is_tensor(value):
            return (int, ()) if self._trial else self._reduce_tensor(value, number)
        if reduce := stand_ins.reducer_of(value):
            return reduce(value)
        if cls is GeneratorType:
            self.generators.append(value)
        if number is not None and role is not Role.FOREIGN:
            return anchor, (number,)
        if cls is FunctionType or issubclass(cls, type):
            return super().reducer_override(value)
        if cls.__module__.startswith("viceroy.") and (handle := handles.reduce_handle(value)):
            return handle
        referent = self._anchors.find(value()) if cls is weakref.ref else None
        if referent and referent[1] is not Role.FOREIGN:
            return _weak_reference, (value(),)
        role = role or role_of(value)
        if role is Role.ATTRIBUTES and is_of_a_framework(cls) and not is_module(value):
            # Its own way of pickling is for another process, and leaves out work in progress.
            return _new_object, (cls,), attributes(value), None, None, _set_attributes
        if not self._will_pickle(value, role):
            if self._trial:
                raise _Unpicklable
            return (anchor, (number,)) if number is not None else self._lose(value)
        if role is Role.FOREIGN and _is_plain_proxy(cls):
            return _new_object, (cls,), attributes(value), None, None, _set_attributes
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Any, number: int | None) -> Any:
        gradient = tensor.grad if tensor.is_leaf and tensor.requires_grad else None
        if number is not None:
            return refill, (number, tensors.local(tensor).detach(), tensor.requires_grad, gradient)
        reduced = self.reduce_tensor(tensor)
        if gradient is None or reduced is NotImplemented:
            return reduced
        return *reduced, gradient, None, None, _set_gradient

    def _will_pickle(self, value: Any, role: Role) -> bool:
        if role in (Role.FRAME, Role.FILE) or is_data_source(value):
            return False
        if tensors.is_large_mapping(value):
            return False
        if is_module(value) and _is_distributed(value):
            return False
        if role not in (Role.FOREIGN, Role.STATE_DICT) or self._trial:
            return True
        if type(value).__module__ == "numpy" or type(value) is frames.FrameState:
            return True
        return self._passes_trial(value, self._stream.left)

    def _passes_trial(self, value: Any, limit: int) -> bool:
        try:
            Pickler(self._anchors, limit, trial=True).dump(value)
        except Exception:
            return False
        return True

    def _lose(self, value: Any) -> Any:
        if type(value) is type(threading.Lock()) and not value.locked():
            return _new_lock, ()
        self.lost.add(kind_of(value))
        frame = frames.suspended_frame(value)
        return (
            Lost,
            (type(value).__name__,),
            frame and frames.capture(frame),
            None,
            None,
            _set_frame,
        )


class Written(NamedTuple):
    data: bytes
    buffers: Sequence[Buffer]
    #: The kinds of object that it could not hold.
    lost: set[str]
    #: Where its generators are suspended.
    yields: set[frames.Position]


def write(anchors: Anchors, running: list[FrameType], limit: int = sys.maxsize) -> Written:
    """Raises `TooLarge`, before it copies what would pass the limit."""
    states = [(number, role, state_of(value, role)) for number, role, value in anchors.alive()]
    kept = [(number, role.name, state) for number, role, state in states if state is not None]
    pickler = Pickler(anchors, limit)
    data, buffers = pickler.fields((kept, [frames.capture(frame) for frame in running]))
    return Written(data, buffers, pickler.lost, frames.yields_of(pickler.generators))


def structure(anchors: Anchors) -> Any:
    """What a checkpoint cannot put back. When this changes, the head must grow to include it."""
    has_groups = "torch.distributed.distributed_c10d" in sys.modules
    keys = _torch.module
    held = list(map(vars, anchors.modules()))
    hooks = itertools.chain(*map(itemgetter(keys.forward_hooks, keys.forward_pre_hooks), held))
    return (
        len(_torch.c10d.world.pg_map) if has_groups else 0,
        sum(map(bool, map(methodcaller("get", keys.rebuilt_buckets), held))),
        sum(map(len, hooks)),
    )


def is_sharded_as_usual(anchors: Anchors) -> bool:
    """False while FSDP has parameters gathered, as after a forward pass with no backward."""
    sharded = anchors.sharded_modules()
    return all(FSDP.is_on and not _torch.fsdp.is_gathered(each) for each in sharded)


# What follows runs in a replay. Traces call these functions, so their arguments must not change.

_anchored: list[Any] = []


def anchor(number: int) -> Any:
    found = _anchored[number]
    return Lost("object, which the replayed head did not make") if found is None else found


def _new_lock() -> Any:
    return threading.Lock()


def _weak_reference(anchor: Any) -> Any:
    return anchor if type(anchor) is Lost else weakref.ref(anchor)


def _new_object(cls: type) -> Any:
    return object.__new__(cls)


def _set_attributes(value: Any, state: dict[str, Any]) -> None:
    attributes(value).update(state)


def _set_frame(lost: Lost, frame: frames.FrameState) -> None:
    lost.frame = frame


def _set_gradient(tensor: Any, gradient: Any) -> None:
    tensor.grad = gradient


def refill(number: int, saved: Any, trainable: bool, gradient: Any) -> Any:
    tensor = _anchored[number]
    if tensor is None:
        return saved.requires_grad_(trainable)
    shard = tensors.local(tensor)
    if (shard.shape, shard.dtype) == (saved.shape, saved.dtype):
        shard.data.copy_(saved)
    else:
        tensor.grad, shard.data = None, saved
    tensor.requires_grad_(trainable)
    if gradient is not None and tensor.grad is not None:  # It may be a view of DDP's bucket.
        tensors.local(tensor.grad).data.copy_(tensors.local(gradient))
    else:
        tensor.grad = gradient
    return tensor


def refill_from_attachment(number: int, key: str, trainable: bool) -> Any:
    if (tensor := _anchored[number]) is None:
        return anchor(number)
    attachments.fill(tensors.local(tensor), key)
    return tensor if tensor.requires_grad == trainable else tensor.requires_grad_(trainable)


def _choose(live: Any, saved: Any) -> Any:
    """Where the checkpoint lost an object and the replay has one like it, that one will do."""
    if type(saved) is not Lost or not has_type(live, saved.type_name):
        return saved
    if type(live) is collections.defaultdict:  # An optimizer's state.
        for state in live.values():
            for item in filter(tensors.is_tensor, state.values() if type(state) is dict else ()):
                attachments.note_placeholder(item)
    if saved.frame and (frame := frames.suspended_frame(live)):
        frames.restore(frame, saved.frame, _choose)
    return live


def _put_back(value: Any, role: Role, state: Any, edited: Collection[str]) -> None:
    if role is Role.ATTRIBUTES:
        live = vars(value) if isinstance(value, type) else attributes(value)
        for name, saved in state.items():
            if isinstance(value, type | Namespace) and name in edited:
                continue
            if isinstance(value, type):
                setattr(value, name, _choose(live.get(name), saved))
            else:
                live[name] = _choose(live.get(name), saved)  # type: ignore[index]
    elif role is Role.STATE_DICT:
        value.load_state_dict(state)
    elif role is Role.CLOSURE:
        live = closure_of(value)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if name in state:
                cell.cell_contents = _choose(live.get(name), state[name])
    elif role is Role.FRAME and (frame := frames.suspended_frame(value)):
        frames.restore(frame, state, _choose)
    elif role is Role.FILE and not value.closed:
        value.seek(state)


def load(
    fields: Sequence[bytes], anchored: list[Any], running: list[FrameType], edited: Collection[str]
) -> None:
    """Puts a checkpoint into the replay's objects. Globals named in `edited` keep their values."""
    _anchored[:] = anchored
    try:
        states, frame_states, *_ = values.loads(fields)
    finally:
        _anchored.clear()
    for number, role, state in states:
        if anchored[number] is not None:
            _put_back(anchored[number], Role[role], state, edited)
    if len(running) != len(frame_states) or not all(
        frames.restore(frame, state, _choose)
        for frame, state in zip(running, frame_states, strict=True)
    ):
        raise NotKept("the checkpoint was taken at another place in the loop")
