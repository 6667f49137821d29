"""How an exception is shown in a cell."""

import os
from types import TracebackType
from typing import Any

import viceroy

_PACKAGE = os.path.dirname(viceroy.__file__) + os.sep


def content(error: BaseException, traceback: list[str]) -> dict[str, Any]:
    """The content of an `error` message."""
    try:
        text = str(error)
    except Exception:
        text = "<exception str() failed>"
    return {"ename": type(error).__name__, "evalue": text, "traceback": traceback}


def without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    """A copy with Viceroy's frames left out."""
    kept = []
    while traceback:
        if not traceback.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
