"""Runs one rank of a job again, alone, from the trace that the recorder kept of it.

Replaying a trace runs the code in it. See docs/replay.md.
"""

from typing import TYPE_CHECKING

from viceroy._lazy import lazy_exports

if TYPE_CHECKING:
    from viceroy.replay._format.manifest import info
    from viceroy.replay._format.result import Result
    from viceroy.replay._format.tape import TraceError
    from viceroy.replay._inputs.taps import recorded, step
    from viceroy.replay._play.launch import minimize, run
    from viceroy.replay._record.saving import save_trace
    from viceroy.replay.export import assert_fixed, extract, write_test
    from viceroy.replay.settings import configure

__all__ = [
    "Result",
    "TraceError",
    "assert_fixed",
    "configure",
    "extract",
    "info",
    "minimize",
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
        "._play.launch": ["minimize", "run"],
        "._format.manifest": ["info"],
        "._format.result": ["Result"],
        "._record.saving": ["save_trace"],
        ".settings": ["configure"],
        "._format.tape": ["TraceError"],
        "._inputs.taps": ["recorded", "step"],
    },
)
