"""Viceroy: a Jupyter kernel and debugger for GPU clusters."""

import importlib
from typing import Any

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Imports each part on first use, so that the kernel and the command line start quickly."""
    if name in ("actor", "config", "debug", "replay", "spmd"):
        return importlib.import_module(f"viceroy.{name}")
    raise AttributeError(f"module 'viceroy' has no attribute {name!r}")
