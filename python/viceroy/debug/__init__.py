"""Breakpoints, stepping and pdb on any rank of a running job, and reports on what it is doing.

A target is an actor mesh, a proc mesh, a slice of one, or a name with ranks, such as
"trainers 0:4". None means everything. Ranks are those of the mesh as it was spawned.
"""

import importlib
from typing import Any

# Every proc imports this package, so nothing is loaded until it is used.
_HOMES = {
    "viceroy.debug.breakpoints": ["Breakpoint", "break_at", "break_on_error", "list_breakpoints"],
    "viceroy.debug.stopped": ["Stopped", "pause", "paused", "post_mortem", "resume", "wait"],
    "viceroy.debug.results": ["EvaluationError", "Frame", "Summary"],
    "viceroy.diagnosis": ["diagnose", "timeline"],
    "viceroy.replay": ["save_trace"],
    "viceroy.stacks": ["profile", "stacks"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
