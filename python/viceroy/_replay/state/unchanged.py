"""The modules that are as the head left them, as most are at every step, and their weights.

A checkpoint need say nothing of such a module. What it says of the weights is the same each time,
but for a few bytes of each, so that is worked out once.
"""

import operator
import weakref
from array import array
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

from viceroy._native import step as native
from viceroy._replay.format import tensors, values
from viceroy._replay.state import checkpoint
from viceroy._replay.state.anchors import Anchors, Role, is_module
from viceroy._replay.state.checkpoint import CONTAINERS

#: Bytes of a weight that is copied. Programs clamp such a one, as a temperature, after the step.
LARGEST_COPIED = 256

_CONSTANTS = frozenset({type(None), bool, int, float, str})
_address, _size = operator.methodcaller("data_ptr"), operator.attrgetter("nbytes")
_trainable = operator.attrgetter("requires_grad")


class Modules:
    """Those that hold only constants, weights and other modules."""

    def __init__(self, anchors: Anchors) -> None:
        self._anchors = anchors
        self._entries: list[tuple[Callable[[], Any], tuple[str, ...], int]] = []
        self.numbers: list[int] = []
        for number, role, value in anchors.alive():
            if is_module(value) and (names := self._constants(checkpoint.state_of(value, role))):
                then = native.fingerprint(value, names, checkpoint.MODULE_PARTS)
                self._entries.append((weakref.ref(value), names, then))
                self.numbers.append(number)

    def look(self) -> tuple[bytes, list[Any]]:
        """For each of `numbers`, whether it is unchanged; and the weights of those that are."""
        return native.unchanged(self._entries, checkpoint.MODULE_PARTS)

    def _constants(self, state: dict[str, Any] | None) -> tuple[str, ...]:
        """Their names, if a module's state has nothing else but weights and modules."""
        rest = dict(state or {})
        _, buffers, _ = (rest.pop(part, {}) for part in checkpoint.MODULE_PARTS)
        empty = [name for name, each in rest.items() if type(each) in CONTAINERS and not each]
        names = (*(name for name, each in rest.items() if self._is_constant(each)), *empty)
        return names if not buffers and len(names) == len(rest) else ()

    def _is_constant(self, value: Any) -> bool:
        """Or an anchor, whose own state is written."""
        if type(value) in _CONSTANTS or tensors.is_tensor(value):
            return not tensors.is_tensor(value)
        found = self._anchors.find(value)
        return found is not None and found[1] is Role.ATTRIBUTES


class Weight(NamedTuple):
    key: str  # Of its attachment.
    shard: Any
    untrained: bool


def key_of(name: str) -> str:
    return f"weight {name}"


class Weights:
    """What a checkpoint says of a list of weights. It keeps none of them alive."""

    def __init__(
        self, weights: list[Any], anchors: Anchors, names: dict[int, str], trained: set[int]
    ) -> None:
        #: The anchors of those that it covers, by their ids.
        self.numbers: dict[int, int] = {}
        self._keys: list[tuple[str, bool]] = []
        self._is_deferred, self._is_covered = bytearray(len(weights)), bytearray(len(weights))
        self._copied = array("Q")  # Addresses and sizes.
        deferred, copied = [], []
        for index, weight in enumerate(weights):
            shard, (number, _) = tensors.local(weight), anchors.find(weight) or (None, None)
            if id(weight) in self.numbers:  # It is tied to an earlier one.
                pass
            elif number not in names or not tensors.is_plain(shard):
                continue
            elif shard.nbytes > LARGEST_COPIED:
                self._is_deferred[index] = True
                self._keys.append((key_of(names[number]), bool(trained) and number not in trained))
                deferred.append((number, self._keys[-1][0], weight.requires_grad))
            elif tensors.lies_in_a_row(shard):
                self._copied.extend((shard.data_ptr(), shard.nbytes))
                layout = tensors.layout_of(shard)[:4]
                copied.append((number, shard.nbytes, layout, weight.requires_grad))
            else:
                continue
            assert number is not None
            self._is_covered[index], self.numbers[id(weight)] = True, number
        self._description = values.dumps((deferred, copied))[0]
        covered = map(tensors.local, compress(weights, self._is_covered))
        self._storages = [weakref.ref(each.untyped_storage()) for each in covered]
        self._then = self._look(weights)

    def _look(self, weights: list[Any]) -> list[Any]:
        covered = list(compress(weights, self._is_covered))
        shards = list(map(tensors.local, covered))
        return [*map(_address, shards), *map(_size, shards), *map(_trainable, covered)]

    def hold_for(self, weights: list[Any]) -> bool:
        """Whether the same weights still have their memory, and are trained as they were."""
        return None not in map(operator.call, self._storages) and self._look(weights) == self._then

    def deferred(self, weights: list[Any]) -> list[Weight]:
        shards = map(tensors.local, compress(weights, self._is_deferred))
        pairs = zip(self._keys, shards, strict=True)
        return [Weight(key, shard, untrained) for (key, untrained), shard in pairs]

    def rest(self, weights: list[Any]) -> list[Any]:
        """Those that it does not cover."""
        return list(compress(weights, map(operator.not_, self._is_covered)))

    def arguments(self) -> tuple[bytes, bytes]:
        """For `refill_weights`, with the small ones as they are now."""
        return self._description, native.joined(self._copied)


# What follows runs in a replay. Traces call these functions, so their arguments must not change.


def refill_weights(description: bytes, data: bytes) -> None:
    deferred, copied = values.loads([description])
    for each in deferred:
        checkpoint.refill_from_attachment(*each)
    start = 0
    for number, size, layout, trainable in copied:
        saved = tensors.rebuild(data[start : start + size], *(*layout, False, False))
        refill_now(number, saved, trainable)
        start += size


def refill_now(number: int, saved: Any, trainable: bool) -> Any:
    live = checkpoint.anchor(number)
    gradient = None if type(live) is checkpoint.Lost else live.grad
    return checkpoint.refill(number, saved, trainable, gradient)


def list_of_weights(numbers: bytes, others: list[Any]) -> list[Any]:
    """-1 stands for the next of the others."""
    rest = iter(others)
    return [next(rest) if each < 0 else checkpoint.anchor(each) for each in array("i", numbers)]
