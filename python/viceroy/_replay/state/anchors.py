"""Anchors: the objects that a replay already has, because it ran the head of the recording.

At the end of the head, the recorder surveys what the actor can reach and notes the path to each
object. The replay, at the same moment, follows the same paths. From then on a checkpoint names such
an object by its number, and its state is put back in place. That is how a lock, a process group or
a DDP wrapper, none of which pickle, end up around the weights of a much later step.
"""

import enum
import io
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CoroutineType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from viceroy._replay.format import stand_ins, tensors
from viceroy._replay.state import frames
from viceroy._replay.state.own_code import is_own_class, own_file

type Label = str | int
type Path = tuple[int, Label, str]  # Its parent's number or -1, its label there, its type's name.

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, range})
_CONTAINERS = (list, tuple, deque, dict)
_LARGEST_CONTAINER = 5000
_MOST_OBJECTS = 200_000
_DEEPEST_IN_LIBRARIES = 3
_classes_of_torch: dict[str, type] = {}
#: Packages that run the training loop themselves. Their objects hold the program's state, and refer
#: to each other and to things that do not pickle, so they are restored in place as own objects are.
#: The adapters add to it.
frameworks = ["viceroy.spmd._pipeline", "viceroy.spmd._parallelize"]


@dataclass(eq=False)
class Namespace:
    """The globals of a module, or of functions that came by value."""

    names: dict[str, Any]


class Role(enum.Enum):
    """How a checkpoint treats an anchor."""

    CONTAINER = enum.auto()  # Not an anchor, only a way to others. It is pickled as usual.
    FIXED = enum.auto()  # Stays as the head left it.
    FOREIGN = enum.auto()  # A library's: by value if it pickles, and otherwise fixed.
    TENSOR = enum.auto()
    ATTRIBUTES = enum.auto()
    STATE_DICT = enum.auto()
    CLOSURE = enum.auto()
    FRAME = enum.auto()
    FILE = enum.auto()


def is_torch(value: object, module: str, name: str) -> bool:
    if (cls := _classes_of_torch.get(name)) is None:
        if (cls := getattr(sys.modules.get(f"torch.{module}"), name, None)) is None:
            return False
        _classes_of_torch[name] = cls
    return issubclass(type(value), cls)


def is_module(value: object) -> bool:
    return is_torch(value, "nn", "Module")


def is_data_source(value: object) -> bool:
    return is_torch(value, "utils.data", "DataLoader")


def role_of(value: Any) -> Role:
    cls = type(value)
    if issubclass(cls, (*_CONTAINERS, MethodType, ModuleType, FrameType, enum.Enum)):
        return Role.CONTAINER
    if tensors.is_tensor(value):
        refillable = value.is_leaf and not value.is_inference() and 0 not in _strides(value)
        return Role.TENSOR if refillable else Role.CONTAINER
    if cls is FunctionType:
        if own_file[value.__code__.co_filename]:
            return Role.CLOSURE
        return Role.FIXED if "<locals>" in value.__code__.co_qualname else Role.CONTAINER
    if issubclass(cls, type):
        if not is_own_class(value):
            return Role.CONTAINER
        return Role.FIXED if issubclass(value, enum.Enum) else Role.ATTRIBUTES
    if stand_ins.reducer_of(value):
        return Role.FOREIGN
    if cls is GeneratorType or cls is CoroutineType:
        return Role.FRAME
    if cls is object or is_data_source(value) or cls.__name__ == "DeviceMesh":
        return Role.FIXED
    if tensors.is_large_mapping(value):
        return Role.FIXED
    if cls in (io.TextIOWrapper, io.BufferedReader):
        return Role.FILE
    if (
        cls is Namespace
        or is_module(value)
        or is_torch(value, "optim", "Optimizer")
        or is_torch(value, "optim.lr_scheduler", "LRScheduler")
        or ((is_own_class(cls) or is_of_a_framework(cls)) and keeps_all_in_its_dict(cls))
    ):
        return Role.ATTRIBUTES
    if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
        return Role.STATE_DICT
    return Role.FOREIGN


def is_of_a_framework(cls: type) -> bool:
    prefixes = tuple(frameworks)
    return any(str(base.__module__).startswith(prefixes) for base in cls.__mro__)


def _strides(tensor: Any) -> tuple[int, ...]:
    shard = tensors.local(tensor)
    return tuple(shard.stride()) if tensors.is_plain(shard) else (0,)


def keeps_all_in_its_dict(cls: type) -> bool:
    return not issubclass(cls, threading.Thread) and all(
        base.__flags__ & 1 << 9 and not vars(base).get("__slots__") for base in cls.__mro__[:-1]
    )


def attributes(value: Any) -> dict[str, Any]:
    """Without calling any `__getattr__`."""
    if isinstance(value, Namespace):
        return value.names
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found


def _children(value: Any) -> Iterator[tuple[Label, Any]]:
    cls = type(value)
    if issubclass(cls, dict):
        for index, (key, child) in enumerate(list(value.items())):
            yield key if type(key) in (str, int) else f"#{index}", child
    elif issubclass(cls, _CONTAINERS):
        yield from enumerate(list(value))
    elif cls is FrameType:
        state = frames.capture(value)
        yield from state.variables.items()
        yield from enumerate(state.stack)
        if own_file[value.f_code.co_filename]:
            yield "#globals", Namespace(value.f_globals)
    elif stand_ins.reducer_of(value):
        return
    elif cls is GeneratorType or cls is CoroutineType:
        yield "#frame", frames.suspended_frame(value)
    elif cls is MethodType:
        yield from (("#self", value.__self__), ("#function", value.__func__))
    elif cls is FunctionType:
        yield from closure_of(value).items()
        if own_file[value.__code__.co_filename]:
            yield "#globals", Namespace(value.__globals__)
    elif issubclass(cls, ModuleType):
        if own_file[vars(value).get("__file__") or "<frozen "]:
            yield "#globals", Namespace(vars(value))
    elif tensors.is_tensor(value):
        yield "#mesh", getattr(value, "device_mesh", None)
    elif issubclass(cls, type):
        if is_own_class(value):
            yield from list(vars(value).items())
            yield "#bases", value.__bases__
    elif cls is Namespace:
        yield from (item for item in list(value.names.items()) if not item[0].startswith("__"))
    elif not is_data_source(value):
        yield from list(attributes(value).items())
        yield "#class", cls


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # Not yet assigned.
            continue
    return found


def identity_of(value: Any) -> int:
    return id(value.names if type(value) is Namespace else value)


def roots_of(
    actor: object, tasks: dict[int, Any], modules: list[str], running: list[FrameType]
) -> dict[str, Any]:
    """Where the paths begin, under labels that traces hold."""
    roots = {"actor": actor} | {f"frame {depth}": frame for depth, frame in enumerate(running)}
    roots |= {f"task {number}": coroutine for number, coroutine in tasks.items()}
    return roots | {f"module {name}": sys.modules.get(name) for name in modules}


class Anchors:
    """The recorder's side. It keeps nothing alive that the actor has let go of, bar namespaces."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.paths: list[Path] = []
        self._held: dict[int, tuple[int, Role, Callable[[], Any]]] = {}
        self._tensors: dict[tuple[int, type, int], int] = {}
        seen: dict[int, Any] = {}  # Holds each object meanwhile, so that no id is used twice.
        datasets: set[int] = set()
        queue = deque[tuple[int, Label, Any, int]]((-1, *root, 0) for root in roots.items())
        while queue and len(seen) < _MOST_OBJECTS:
            parent, label, value, depth = queue.popleft()
            if type(value) in _SCALARS or identity_of(value) in seen:
                continue
            seen[identity_of(value)] = value
            number, role = len(self.paths), role_of(value)
            self.paths.append((parent, label, type(value).__name__))
            self._hold(number, value, role)
            if is_data_source(value):
                datasets.add(id(value.dataset))
            if role in (Role.FOREIGN, Role.STATE_DICT, Role.FIXED):
                depth += 1
            elif role is not Role.CONTAINER and role is not Role.TENSOR:
                depth = 0
            large = issubclass(type(value), _CONTAINERS) and len(value) > _LARGEST_CONTAINER
            if depth <= _DEEPEST_IN_LIBRARIES and not large:
                queue.extend((number, *child, depth) for child in _children(value))
        # Batches are recorded, so a loader's dataset need not be.
        for identity in datasets & self._held.keys():
            self.fix(identity)
        self._modules = [held[2] for held in self._held.values() if is_module(held[2]())]
        self._sharded = [
            each for each in self._modules if is_torch(each(), "distributed.fsdp", "FSDPModule")
        ]

    def fix(self, identity: int) -> None:
        """From now on the anchor stays as the head left it."""
        number, _, reference = self._held[identity]
        self._held[identity] = (number, Role.FIXED, reference)

    def modules(self) -> list[Any]:
        return [module for reference in self._modules if (module := reference()) is not None]

    def sharded_modules(self) -> list[Any]:
        """One that FSDP shards later gains hooks, and so the head grows."""
        return [module for reference in self._sharded if (module := reference()) is not None]

    def _hold(self, number: int, value: Any, role: Role) -> None:
        if role is Role.TENSOR:
            # torch refuses to swap a tensor that has a weak reference, as `Module.to` may.
            self._tensors[_tensor_key(value)] = number
        elif type(value) in (Namespace, object):
            self._held[identity_of(value)] = (number, role, lambda: value)
        elif role is not Role.CONTAINER and type(value).__weakrefoffset__:
            self._held[id(value)] = (number, role, weakref.ref(value))

    def find(self, value: Any) -> tuple[int, Role] | None:
        if tensors.is_tensor(value):
            number = self._tensors.get(_tensor_key(value)) if value.is_leaf else None
            return None if number is None else (number, Role.TENSOR)
        found = self._held.get(id(value))
        return found[:2] if found and found[2]() is value else None

    def alive(self, identities: Iterable[int] | None = None) -> Iterator[tuple[int, Role, Any]]:
        """All, or those that had these `identities`."""
        chosen = list(self._held if identities is None else identities)
        for number, role, reference in map(self._held.__getitem__, chosen):
            if (value := reference()) is not None:
                yield number, role, value


def _tensor_key(tensor: Any) -> tuple[int, type, int]:
    shard = tensors.local(tensor)
    movable = shard is not tensor or is_torch(tensor, "nn", "Parameter")
    return (
        id(tensor),
        type(tensor),
        0 if movable or not tensors.is_plain(shard) else shard.data_ptr(),
    )


def has_type(value: object, name: str) -> bool:
    """By the name that a trace has. Released ones have "_Listing" for what is now a generator."""
    return type(value).__name__ == name or (
        name == "_Listing" and type(value) in (GeneratorType, map)
    )


def follow(paths: list[Path], roots: dict[str, Any]) -> list[Any]:
    """The replay's side: the object at each path, or None where it has none of that type."""
    found: list[Any] = []
    children: dict[int, dict[Any, Any]] = {-1: roots}
    for parent, label, type_name in paths:
        if parent not in children:
            children[parent] = dict(_children(found[parent]))
        value = children[parent].get(label)
        found.append(value if has_type(value, type_name) else None)
    return found
