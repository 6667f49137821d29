"""Names the rank at fault in a hang, a crash or a slow job.

Each proc writes a ledger (`journal`, `ledger`). Agents read it from outside (`readings`), the
controller joins it with stacks and source (`evidence`), and C++ does the reasoning.
"""

import importlib
from typing import Any

# Every proc imports this package, so nothing is loaded until it is used.
_HOMES = {
    "Diagnosis": "report",
    "Finding": "report",
    "Timeline": "trace_events",
    "diagnose": "examine",
    "timeline": "trace_events",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
