"""Names the rank at fault in a hang, a crash or a slow job.

Each proc writes a ledger (`journal`, `ledger`). Agents read it from outside (`readings`), the
controller joins it with stacks and source (`evidence`), and C++ does the reasoning.
"""

from viceroy._lazy import lazy_exports

# Every proc imports this package, so nothing is loaded until it is used.
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        ".examine": ["diagnose"],
        ".report": ["Diagnosis", "Finding"],
        ".trace_events": ["Timeline", "timeline"],
    },
)
__all__ = __dir__()
