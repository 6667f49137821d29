"""Runs a script or a module as `python` would, in this process."""

import importlib.machinery
import os
import runpy
import sys
import tokenize
from types import ModuleType

from viceroy._runtime import sources


def run(arguments: list[str]) -> None:
    """`arguments` is a path or "-m" and a module, and then the program's own.

    Unlike with `runpy` alone, `__main__` stays in place afterwards, for threads and exit handlers.
    """
    if not arguments or arguments == ["-m"]:
        raise ValueError("expected a script, or -m and a module")
    main = sys.modules["__main__"] = ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
        return
    path = os.path.abspath(arguments[0])
    sys.argv = list(arguments)
    if os.path.isdir(path):
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
        return
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    with tokenize.open(path) as file:
        text = file.read()
    sources.register(path, text)
    main.__file__ = path
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    exec(compile(text, path, "exec", dont_inherit=True), vars(main))


class ScriptExit(Exception):
    """A rank's script called `sys.exit` with a failure."""


def run_as_rank(arguments: list[str]) -> None:
    try:
        run(arguments)
    except SystemExit as exit:
        if exit.code not in (None, 0):
            failure = ScriptExit(f"the script exited with {exit.code!r}")
            raise failure.with_traceback(exit.__traceback__) from None
