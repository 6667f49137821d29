"""Puts a feature's replacements in place, all or none, so that they look like the originals."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, ClassMethodDescriptorType, FunctionType, MethodType
from typing import Any, NamedTuple

from viceroy._features import Feature
from viceroy._native import interpreter
from viceroy._patches.targets import Place, Target, Unfit, function_of

ALL: list["Patches"] = []

_HEAP_TYPE = 1 << 9
#: The function that each replacement is, or that a built-in one calls.
_functions: dict[object, Any] = {}
#: One of the replacements that share each code object.
_by_code: dict[object, FunctionType] = {}
_visitors: list[Callable[[FunctionType], object]] = []


class Named(NamedTuple):
    """Marks a maker that is given the target's name, "module.path", before the original."""

    make: Callable[[str, Any], Any]


type Maker = Callable[[Any], Any] | Named
"""Given the original function, returns its replacement, or itself to leave it. A class method's
gets the class first."""


class _Change(NamedTuple):
    owner: Any
    name: str
    before: Any  # None if it was inherited.
    after: Any


class Patches:
    """What one feature replaces. Each keyword is a role: the targets that one maker serves.

    With `beneath`, a target that Viceroy has replaced keeps that replacement, and the new one
    becomes its `__wrapped__`, which it must look up at each call.
    """

    def __init__(
        self, feature: Feature, *, beneath: bool = False, **roles: str | Target | list[Target]
    ) -> None:
        self.feature, self._beneath = feature, beneath
        self.roles = {role: _listed(rows) for role, rows in roles.items()}
        self._prepared: list[_Change] = []
        ALL.append(self)

    @property
    def targets(self) -> list[Target]:
        return [target for targets in self.roles.values() for target in targets]

    def owner(self, role: str) -> Any:
        """The class or module that has the role's first target."""
        return self.roles[role][0].find()[0].owner

    def faults(self) -> list[str]:
        """What each probe that fails says. It turns nothing off."""
        found = []
        for target in self.targets:
            try:
                target.find()
            except Unfit as why:
                found.append(str(why))
        return found

    def apply(self, **makers: Maker) -> bool:
        """For good, with a maker for each role, in the table's order. It imports the targets'
        modules. False, with nothing changed, if the feature is off or has now been turned off."""
        prepared, self._prepared = self._prepared, []
        if prepared and self.feature.is_on and _redo(prepared):
            return True
        return self._apply(makers) is not None

    def prepare(self, **makers: Maker) -> None:
        """In the zygote: makes the replacements and takes them out again. Its procs then share
        them, and their `apply` only assigns, unless a target has changed meanwhile."""
        if not self._prepared:
            self._prepared = self._apply(makers) or []
            _undo(self._prepared)

    @contextlib.contextmanager
    def applied(self, **makers: Maker) -> Iterator[None]:
        """Like `apply`, for one block. What has been replaced again meanwhile stays."""
        changes = self._apply(makers) or []
        try:
            yield
        finally:
            _undo(changes)
            for change in changes:
                _functions.pop(change.after, None)

    def _apply(self, makers: dict[str, Maker]) -> list[_Change] | None:
        assert makers.keys() == self.roles.keys()
        if not self.feature.is_on:
            return None
        changes: list[_Change] = []
        try:
            found = [
                (makers[role], target, place)
                for role, targets in self.roles.items()
                for target in targets
                for place in target.find()
            ]
            for make, target, place in found:
                try:
                    self._replace(make, target, place, changes)
                except Exception as error:
                    raise Unfit(f"{place} cannot be replaced ({error!r})") from None
        except Unfit as why:
            _undo(changes)
            self.feature.turn_off(str(why))
            return None
        return changes

    def _replace(self, make: Maker, target: Target, place: Place, changes: list[_Change]) -> None:
        replacement = member = place.member()
        if self._beneath and (upper := _functions.get(member)):
            while lower := _functions.get(upper.__wrapped__):
                upper = lower
            below = Place(place.module, "__wrapped__", upper)
            _assign(below, _make(make, place, upper.__wrapped__), changes)
        elif (function := _make(make, place, function_of(member))) is not function_of(member):
            _assign(place, replacement := _like(member, function, place), changes)
            _functions[replacement] = function
            for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                if function_of(member) in able:
                    able.add(replacement)
        for export, is_listed in target.exports(place.attribute):
            other = export.member()
            if other is member:
                _assign(export, replacement, changes)
            elif type(other) is MethodType and other.__func__ is member:
                _assign(export, MethodType(replacement, other.__self__), changes)
            elif is_listed and other is not replacement:  # Someone has wrapped it there.
                _assign(export, _make(make, place, other), changes)


def for_each_code(visit: Callable[[FunctionType], object]) -> None:
    """Calls it with one replacement for each code object, also for those that are made later."""
    if visit not in _visitors:
        _visitors.append(visit)
        for function in list(_by_code.values()):
            visit(function)


def _listed(rows: str | Target | list[Target]) -> list[Target]:
    if isinstance(rows, list):
        return rows
    return [Target(rows) if isinstance(rows, str) else rows]


def _make(make: Maker, place: Place, original: Any) -> Any:
    function = make.make(str(place), original) if isinstance(make, Named) else make(original)
    if function is not original and type(function) is FunctionType:
        copied = ("__dict__",) if type(original) is FunctionType else ()
        functools.update_wrapper(function, original, updated=copied)
        if _by_code.setdefault(function.__code__, function) is function:
            for visit in _visitors:
                visit(function)
    return function


def _like(member: Any, function: Any, place: Place) -> Any:
    """The same kind of function as `member`, which pickles by the name of its place. Libraries
    check such things, and a built-in function does not bind when it is put in a class."""
    if isinstance(member, staticmethod | classmethod):
        return type(member)(function)
    if type(member) is ClassMethodDescriptorType:
        return interpreter.disguise_class_method(function, member)
    if type(member) is BuiltinFunctionType:
        return interpreter.disguise(function, member, place.module, place.attribute)
    if type(function) is FunctionType and place.owner is sys.modules[place.module]:
        function.__module__, function.__qualname__ = place.module, place.path
    return function


def _assign(place: Place, value: Any, changes: list[_Change]) -> None:
    owner, name = place.owner, place.attribute
    change = _Change(owner, name, vars(owner).get(name), value)
    _swap(*change)
    changes.append(change)


def _undo(changes: list[_Change]) -> None:
    for owner, name, before, after in reversed(changes):
        _swap(owner, name, after, before)


def _redo(changes: list[_Change]) -> bool:
    for done, change in enumerate(changes):
        if not _swap(*change):
            _undo(changes[:done])
            return False
    return True


def _swap(owner: Any, name: str, old: Any, new: Any) -> bool:
    """Only if `old` is there."""
    if vars(owner).get(name) is not old:
        return False
    if new is None:
        delattr(owner, name)
    elif isinstance(owner, type) and not owner.__flags__ & _HEAP_TYPE:
        interpreter.set_builtin_attribute(owner, name, new)
    else:
        setattr(owner, name, new)
    return True
