"""Runs one rank of a job again, alone, from the trace that the recorder kept of it.

Replaying a trace runs the code in it. See docs/replay.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from viceroy.replay.export import assert_fixed, extract, write_test
    from viceroy.replay.launch import run
    from viceroy.replay.manifest import info
    from viceroy.replay.result import Result
    from viceroy.replay.saving import save_trace
    from viceroy.replay.settings import configure
    from viceroy.replay.tape import TraceError
    from viceroy.replay.taps import recorded, step

__all__ = [
    "Result",
    "TraceError",
    "assert_fixed",
    "configure",
    "extract",
    "info",
    "recorded",
    "run",
    "save_trace",
    "step",
    "write_test",
]

_HOMES = {
    **dict.fromkeys(("assert_fixed", "extract", "write_test"), "export"),
    **dict.fromkeys(("recorded", "step"), "taps"),
    "run": "launch",
    "info": "manifest",
    "Result": "result",
    "save_trace": "saving",
    "configure": "settings",
    "TraceError": "tape",
}


def __getattr__(name: str) -> Any:
    """Every proc imports this package for the recorder, and need not load the replayer."""
    if name not in _HOMES:
        raise AttributeError(f"module 'viceroy.replay' has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
