"""Runs one rank of a job again, alone, from the trace that the recorder kept of it.

Replaying a trace runs the code in it. See docs/replay.md.
"""

from typing import TYPE_CHECKING

from viceroy._lazy import lazy_exports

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

# Every proc imports this package for the recorder, and need not load the replayer.
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        ".export": ["assert_fixed", "extract", "write_test"],
        ".launch": ["run"],
        ".manifest": ["info"],
        ".result": ["Result"],
        ".saving": ["save_trace"],
        ".settings": ["configure"],
        ".tape": ["TraceError"],
        ".taps": ["recorded", "step"],
    },
)
