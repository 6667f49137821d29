"""What every rank is doing, read from outside: `stacks` looks once, and `profile` samples."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from viceroy.stacks._frames import Frame
    from viceroy.stacks._profile import Difference, Profile
    from viceroy.stacks._read import profile, stacks
    from viceroy.stacks._report import Group, Stacks

__all__ = ["Difference", "Frame", "Group", "Profile", "Stacks", "profile", "stacks"]


def __getattr__(name: str) -> Any:
    """Every proc imports this package for its plugin, so the rest waits until it is used."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = {
        "Frame": "_frames",
        "Group": "_report",
        "Stacks": "_report",
        "Difference": "_profile",
        "Profile": "_profile",
    }
    return getattr(importlib.import_module(f"{__name__}.{homes.get(name, '_read')}"), name)
