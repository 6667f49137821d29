"""Viceroy's magics. Its own kernel has them; in another, run `%load_ext viceroy.magics`.

Each public module here defines `register(shell)`, and imports its heavy parts only when its magic
runs, since the kernel loads them all as it starts.
"""

import importlib
import pkgutil
from typing import Any


def load_ipython_extension(shell: Any) -> None:
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{__name__}.{module.name}").register(shell)
