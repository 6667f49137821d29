"""A checkpoint that is cheap enough for every step: it copies what is small, and defers the rest.

Weights stand still until the optimizer's next step, so they can be read after a failure. Gradients
and the optimizer's state are left as the head made them, since the step makes the first anew and
ends before it uses the second.
"""

import functools
import re
from array import array
from collections.abc import Callable
from itertools import compress, repeat
from types import FrameType
from typing import Any, Protocol

from viceroy import _torch
from viceroy._replay.format import attachments, tensors, values
from viceroy._replay.state import checkpoint, frames, unchanged
from viceroy._replay.state.anchors import Anchors, Role, attributes, identity_of, is_torch
from viceroy._replay.state.checkpoint import CONTAINERS, Lost, Written
from viceroy._replay.state.unchanged import Weight

_LONGEST_COPIED = 256  # Items of a container.
_LONGEST_FROZEN = 20_000  # A longer one is taken to change only by growing.
_LARGEST_OBJECT = 64 << 10  # A library's larger one, such as a tokenizer, is taken not to change.
_LARGEST_VALUE = 256 << 20
_OF_TORCH = f"{_torch.module.in_compiled}|{_torch.module.in_checkpointed}"
_WRAPPERS = re.compile(rf"(?<![^.])(module|_forward_module|{_OF_TORCH})\.")
_PARAMETERS, _, _ = checkpoint.MODULE_PARTS


class Deferring(Protocol):
    """Keeps track of what is deferred."""

    def weights(self, weights: Callable[[], list[Weight]], earlier: Any = None) -> object:
        """Its result may be given as `earlier`, for the same weights in the same memory."""

    def state(self, tensor: Any) -> str | None:
        """The attachment's key, or None if it is to be copied."""

    def value(self, pickled: Callable[[], bytes]) -> str: ...


def weight_name(qualified: str, parameter: Any) -> str:
    """The same on each replica, whatever wraps the model."""
    name = _WRAPPERS.sub("", qualified)
    if tensors.local(parameter) is parameter:
        return name
    places = zip(parameter.device_mesh.get_coordinate() or (), parameter.placements, strict=False)
    return f"{name}{[index for index, placement in places if not placement.is_replicate()]}"


def weight_names(anchors: Anchors) -> dict[int, str]:
    """By anchor."""
    modules, names = anchors.modules(), dict[int, str]()
    children = {id(child) for module in modules for child in module.children()}
    taken: set[str] = set()
    for root in [module for module in modules if id(module) not in children]:
        for qualified, parameter in root.named_parameters():
            if (found := anchors.find(parameter)) and found[0] not in names:
                name = weight_name(qualified, parameter)
                names[found[0]] = name = f"{name} #{len(names)}" if name in taken else name
                taken.add(name)
    return names


def size_of_weights(anchors: Anchors) -> int:
    held = [attributes(module)[_PARAMETERS].values() for module in anchors.modules()]
    return sum(tensors.local(each).nbytes for some in held for each in some if each is not None)


class _Call:
    """Unpickles as a function's result."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, original: Any = None) -> None:
        self._reduced = (function, arguments)
        self._original = original  # So that its id is not used again meanwhile.

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _ValuePickler(checkpoint.Pickler):
    """For a deferred value. The checkpoint itself restores the weights that it refers to."""

    def _reduce_tensor(self, tensor: Any, number: int | None) -> Any:
        if number is not None and is_torch(tensor, "nn", "Parameter"):
            return checkpoint.anchor, (number,)
        return self.reduce_tensor(tensor)


def _pickle_value(anchors: Anchors, value: Any, length: int | None) -> bytes:
    value = value[:length] if type(value) is list else value
    data, buffers = _ValuePickler(anchors, _LARGEST_VALUE).fields(value)
    return values.dumps([data, *(bytes(each.raw()) for each in buffers)])[0]


def load_value(key: str, type_name: str) -> Any:
    data = attachments.read(key)
    return Lost(type_name) if data is None else values.loads(values.loads([data]))


class _Pickler(checkpoint.Pickler):
    def __init__(self, writer: "Writer", deferring: Deferring, limit: int) -> None:
        super().__init__(writer.anchors, limit, deferring.state)
        self._covered = writer.weights.numbers
        self._names, self._trained, self._deferring = writer.names, writer.trained, deferring
        #: What stands for an object, by its id. None for a container that is never deferred.
        self.stand_ins: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) not in CONTAINERS:
            return None
        if type(value) is list and value and id(value[0]) in self._covered:  # An optimizer's.
            if id(value) not in self.stand_ins:
                self.stand_ins[id(value)] = self._by_numbers(value)
            return self.stand_ins[id(value)]
        if len(value) > _LONGEST_COPIED:
            if id(value) not in self.stand_ins:
                frozen = (
                    value.copy()
                    if type(value) is not tuple and len(value) <= _LONGEST_FROZEN
                    else value
                )
                self.stand_ins[id(value)] = self._deferred(frozen, value)
            return self.stand_ins[id(value)]
        return None

    def _by_numbers(self, items: list[Any]) -> _Call:
        numbers = array("i", map(self._covered.get, map(id, items), repeat(-1)))
        others = list(compress(items, map((-1).__eq__, numbers)))
        return _Call(unchanged.list_of_weights, numbers.tobytes(), others, original=items)

    def _deferred(self, value: Any, original: Any) -> _Call:
        pickled = functools.partial(_pickle_value, self._anchors, value, len(value))
        key = self._deferring.value(pickled)
        return _Call(load_value, key, type(value).__name__, original=original)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _Call:
            return NotImplemented
        if tensors.is_tensor(value):
            return self._reduce_tensor(value, (self._anchors.find(value) or (None,))[0])
        large = tensors.is_array(value) and value.nbytes > 16 * _LARGEST_OBJECT
        if large and not tensors.is_large_mapping(value):
            return self._deferred(value, value).__reduce__()
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Any, number: int | None) -> Any:
        shard = tensors.local(tensor)
        if number is None:
            return self.reduce_tensor(tensor)
        key: str | None
        if number in self._names and shard.nbytes > unchanged.LARGEST_COPIED:
            untrained = bool(self._trained) and number not in self._trained
            weight = Weight(key := unchanged.key_of(self._names[number]), shard, untrained)
            self._deferring.weights(lambda: [weight])
        else:
            key = self._deferring.state(shard)
        if key is None:
            return unchanged.refill_now, (number, _copy_of(shard), tensor.requires_grad)
        return checkpoint.refill_from_attachment, (number, key, tensor.requires_grad)

    def _passes_trial(self, value: Any, limit: int) -> bool:
        passes = super()._passes_trial(value, min(limit, _LARGEST_OBJECT))
        if not passes and self._anchors.find(value):
            self._anchors.fix(id(value))
        return passes


def _copy_of(tensor: Any) -> _Call:
    data = tensors.buffer_of(tensor) if tensor.is_cuda else bytes(tensors.Bytes(tensor))
    return _Call(tensors.rebuild, data, *tensors.layout_of(tensor)[:4], False, False)


class Writer:
    """For the checkpoints that follow one head."""

    def __init__(self, anchors: Anchors) -> None:
        self.anchors, self.names = anchors, weight_names(anchors)
        self.trained: set[int] = set()  # The weights that an optimizer holds.
        for _, _, value in anchors.alive():
            if is_torch(value, "optim", "Optimizer"):
                groups = attributes(value).get("param_groups", [])
                found = [anchors.find(each) for group in groups for each in group["params"]]
                self.trained |= {each[0] for each in found if each and each[0] in self.names}
        self._modules = unchanged.Modules(anchors)
        self._settle(*self._modules.look())

    def _settle(self, which: bytes, weights: list[Any]) -> None:
        """For as long as these modules are the unchanged ones, and their weights stay in place."""
        self._which, skipped = which, set(compress(self._modules.numbers, which))
        self.weights = unchanged.Weights(weights, self.anchors, self.names, self.trained)
        self._listed: object = None
        self._changing = [
            identity_of(value)
            for number, role, value in self.anchors.alive()
            if role not in (Role.FOREIGN, Role.FIXED) and number not in skipped
        ]

    def write(self, running: list[FrameType], deferring: Deferring, limit: int) -> Written:
        which, weights = self._modules.look()
        if which != self._which or not self.weights.hold_for(weights):
            self._settle(which, weights)
        self._listed = deferring.weights(lambda: self.weights.deferred(weights), self._listed)
        pickler = _Pickler(self, deferring, limit)
        kept, rest = [], self.weights.rest(weights)
        for number, role, value in self.anchors.alive(self._changing):
            if (state := checkpoint.state_of(value, role)) is not None:
                if role is Role.ATTRIBUTES:
                    if is_torch(value, "optim", "Optimizer") and "state" in state:
                        state["state"] = Lost(type(state["state"]).__name__)
                    for part in (state, *map(state.get, checkpoint.MODULE_PARTS)):
                        pickler.stand_ins[id(part)] = None
                kept.append((number, role.name, state))
        pickler.stand_ins |= {id(kept): None, id(rest): None}
        refill = _Call(unchanged.refill_weights, *self.weights.arguments())
        data, buffers = pickler.fields((kept, list(map(frames.capture, running)), refill, rest))
        return Written(data, buffers, pickler.lost, frames.yields_of(pickler.generators))
