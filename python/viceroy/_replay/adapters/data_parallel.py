"""DDP and FSDP, whose collectives move as many bytes as the model has, at every step.

None of that need be copied. Reduced gradients stay in their buckets, and what FSDP gathers is the
other ranks' shards, which stand still while they wait.
"""

import enum
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

from viceroy import _device, _patches
from viceroy._native.collectives import variable_of
from viceroy._replay.format import attachments, tensors
from viceroy._replay.inputs.journal import current
from viceroy._torch import autograd, fsdp, training

WEIGHTS_INPUT = "the weights of rank 0"

_GRADIENTS = (fsdp.reduce_function, autograd.backward_function)
_PASSING = ("torch.distributed.", training.private_modules, "torch.utils.", "deepspeed.")
_OF_DDP = ("torch.distributed.algorithms.", "deepspeed.runtime.zero.", "deepspeed.runtime.engine")


@dataclass
class Shards:
    """The parameters that one all-gather of FSDP is for."""

    name: str  # The same on every rank.
    parameters: list[Callable[[], Any]]  # Weak references to FSDP's own objects.
    gathers: dict[object, Any] = field(default_factory=dict)  # The recorder's.

    def contribution(self) -> Any:
        """What this rank would give to the all-gather now. None if the model is gone."""
        held = [reference() for reference in self.parameters]
        if None in held:
            return None
        shards = [(_device.to_host(fsdp.shard(each)), each) for each in held]
        flat = [shard.to(each.param_dtype or each.orig_dtype) for shard, each in shards]
        return sys.modules["torch"].cat(flat)


_shards: dict[int, Shards] = {}  # By the id of the first parameter.


class Caller(enum.IntEnum):
    """What a frame on the stack says of a collective's purpose."""

    OURS = 0
    PASSING = 1  # Its caller may say more.
    GATHERING = 2
    REDUCING = 3
    OTHER = 4


def caller_of(frame: FrameType) -> Caller:
    function, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
    if module.startswith("viceroy."):
        return Caller.OURS
    if function == fsdp.gather_function:
        return Caller.GATHERING
    if function in _GRADIENTS or module.startswith(_OF_DDP):
        return Caller.REDUCING
    return Caller.PASSING if module.startswith(_PASSING) else Caller.OTHER


def shards_of(frame: FrameType) -> Shards:
    """Of a frame that is `GATHERING`."""
    parameters = variable_of(frame, fsdp.gathered_variable)
    first = parameters[0]
    known = _shards.get(id(first))
    if known and known.parameters[0]() is first and len(known.parameters) == len(parameters):
        return known
    owner = type(fsdp.parameter_place(first).module).__name__
    name = f"{fsdp.parameter_name(first)} ({owner}) and {len(parameters) - 1} more"
    weakref.finalize(first, _shards.pop, id(first), None)
    _shards[id(first)] = Shards(name, [weakref.ref(each) for each in parameters])
    return _shards[id(first)]


def _broadcast_tap(original: Any) -> Any:
    """DDP begins by sending rank 0's weights, in buffers that are gone before any failure."""

    def changed_by_broadcast(group: Any, held: list[Any], *args: Any) -> list[Any]:
        before = [each.is_contiguous() and tensors.sample_of(each) for each in held]
        original(group, held, *args)
        pairs = zip(held, before, strict=True)
        return [None if old and old == tensors.sample_of(each) else each for each, old in pairs]

    def broadcast(group: Any, held: list[Any], *args: Any) -> None:
        journal = current.journal
        if not (
            journal is not None
            and all(map(tensors.is_plain, held))
            and journal.defers_weights(sum(each.nbytes for each in held))
        ):
            return original(group, held, *args)  # type: ignore[no-any-return]
        sent = journal.look_up(WEIGHTS_INPUT, lambda: changed_by_broadcast(group, held, *args))
        for tensor, new in zip(held, sent, strict=True):
            if not (new is None or new is tensor or attachments.is_placeholder(new)):
                tensor.data.copy_(new)

    return broadcast


def install(torch: ModuleType) -> None:
    if torch.distributed.is_available():
        _patches.DDP.apply(broadcast=_broadcast_tap)
