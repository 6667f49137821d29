"""How an exception is shown in a cell."""

import re
import traceback
from types import TracebackType
from typing import Any

from viceroy import _provenance, _views
from viceroy._runtime.code import sources
from viceroy._runtime.messages.errors import ActorError, SupervisionError

_RED, _BOLD, _PLAIN = "\x1b[31m", "\x1b[1m", "\x1b[0m"


def content(error: BaseException, lines: list[str]) -> dict[str, Any]:
    """The content of an `error` message."""
    try:
        text = str(error)
    except Exception:
        text = "<exception str() failed>"
    return {"ename": type(error).__name__, "evalue": text, "traceback": lines}


def without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    """A copy with Viceroy's frames left out."""
    kept = []
    while trace:
        if not trace.tb_frame.f_code.co_filename.startswith(_provenance.VICEROY):
            kept.append(trace)
        trace = trace.tb_next
    for entry in reversed(kept):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


def hide_own_frames_in_causes(error: BaseException) -> None:
    seen = {id(error)}
    while (cause := error.__cause__ or error.__context__) and id(cause) not in seen:
        seen.add(id(cause))
        error = cause.with_traceback(without_own_frames(cause.__traceback__))


def is_remote(error: BaseException) -> bool:
    return isinstance(error, ActorError | SupervisionError)


def _has_frames(error: BaseException) -> bool:
    return any(not each.dead for each in getattr(error, "failures", {}).values())


def buttons(error: BaseException, cell: int) -> dict[str, Any] | None:
    """The content of a `display_data` message with Debug and Replay, if `error` has them to offer.
    Each button runs a magic in a new cell, since a prompt needs a cell of its own."""
    offers = {}
    if trace := getattr(error, "trace", None):
        replay = f'%replay "{trace}"' if re.search(r"[\s']", trace) else f"%replay {trace}"
        offers = {"Debug": f"{replay} --pdb", "Replay": replay}
    if _has_frames(error):
        offers["Debug"] = f"%debug In[{cell}]"
    if not offers:
        return None
    data = {"text/plain": "", "text/html": _views.render("offers.html", offers=offers)}
    return {"data": data, "metadata": {}, "transient": {}}


def describe_remote(error: BaseException) -> list[str]:
    """The ranks' side first, since that is where the fault is; then the notes, then the call."""
    lines = [
        f"{_RED}{line}{_PLAIN}" if line.startswith("On rank") else line
        for line in str(error).split("\n")
    ]
    lines[0] = f"{_RED}{type(error).__name__}{_PLAIN}: {lines[0]}"
    notes = list(getattr(error, "__notes__", ()))
    if _has_frames(error):
        notes.append("To open its frames in pdb: %debug")
    if notes:
        lines += ["", *(f"{_BOLD}{note}{_PLAIN}" for note in notes)]
    callers = traceback.extract_tb(without_own_frames(error.__traceback__))
    callers[:] = [caller for caller in callers if "/IPython/" not in caller.filename]
    for caller in callers:
        caller.filename = sources.label(caller.filename)
    if callers:
        lines += ["", "Called from:", "".join(callers.format()).rstrip()]
    return lines
