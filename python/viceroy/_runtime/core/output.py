"""Shows what procs print, in the controller."""

import os
import select
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from viceroy._native import node as native
from viceroy._native.node import Node

if TYPE_CHECKING:
    from viceroy._runtime.core.connection import Connection
    from viceroy._runtime.core.targets import Target

_GATHERING = 0.1

context = 0
"""The cell that is running. Calls carry it, and their output comes back with it."""

_node: Node | None = None
_stopped = -1
"""Wakes the thread that shows `_node`'s output, which then closes it."""
_lock = threading.RLock()
_reconfigured = threading.Event()
_labels: dict[int, str] = {}
_window = _GATHERING
_folding = True
_in_notebook = False
filters: dict[int, Callable[[int, int, bytes], bytes]] = {}
"""By proc mesh: takes a rank, a descriptor and its output, and returns what to show."""
logged_meshes: dict[int, "Target"] = {}
"""Each proc mesh that runs, and the latest that were stopped."""


def _write_to_standard_streams(_context: int, stream: str, text: str) -> None:
    file = getattr(sys, stream)
    encoding = getattr(file, "encoding", None) or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding))
    file.flush()


_sink: Callable[[int, str, str], None] = _write_to_standard_streams


def set_context(number: int) -> None:
    global context
    context = number


def set_sink(write: Callable[[int, str, str], None]) -> None:
    """Has `write(context, stream, text)` called, from any thread. Floods are then cut short."""
    global _sink, _in_notebook
    _sink, _in_notebook = write, True
    if _node is not None:
        _node.limit_output()


def introduce(procs: "Target", labelled: bool) -> None:
    """A proc mesh is about to start. Unless `labelled`, its output passes unchanged."""
    logged_meshes[procs.id] = procs
    if labelled or _in_notebook:
        _label(procs.id, procs.name)


def _label(mesh: int, name: str) -> None:
    _labels[mesh] = "" if name == "procs" else f"{name} "


def configure(mesh: int, name: str, labelled: bool, window: float | None) -> None:
    """Equal lines that arrive within `window` seconds are shown once. None shows each."""
    global _window, _folding
    flush()
    if labelled:
        _label(mesh, name)
        _window, _folding = max(window or 0, _GATHERING), window is not None
    else:
        _labels.pop(mesh, None)
    _reconfigured.set()


def forget(mesh: int) -> None:
    with _lock:
        for table in (logged_meshes, _labels, filters):
            table.pop(mesh, None)
        if _node is not None:
            _node.forget_logs(mesh)


def start(connection: "Connection") -> None:
    global _node, _stopped
    _node, _stopped = connection.node, os.eventfd(0)
    if _in_notebook:
        _node.limit_output()
    connection.start_thread("viceroy-output", _show, _node, _stopped)


def stop(node: Node) -> None:
    global _node
    with _lock:
        if _node is node:
            flush(bulk_patience=0)
            _node = None
            _reconfigured.set()
            os.eventfd_write(_stopped, 1)


def _show(node: Node, stopped: int) -> None:
    news = select.poll()
    for fd in (node.output_fd(), stopped):
        news.register(fd, select.POLLIN)
    while stopped not in dict(news.poll()):
        while _node is node and _reconfigured.wait(_window if _labels else 0.01):
            _reconfigured.clear()  # The new window starts now.
        flush(patience=0.25)
    os.close(stopped)


def flush_news() -> None:
    """So that what a call printed is shown before what its caller prints next."""
    if _node is not None and _node.has_output():
        flush()


def flush(patience: float = 0, bulk_patience: float = 30) -> None:
    """Shows what is new. A line may stay unfinished that long: see runtime/logs/log_book.hpp."""
    with _lock:
        if _node is None:
            return
        for number, stream, text, mesh, rank in _node.take_output(
            patience, bulk_patience, _labels, _folding
        ):
            try:
                if mesh in filters:
                    text = filters[mesh](rank, stream, text)
                _sink(number, "stdout" if stream == 1 else "stderr", text.decode(errors="replace"))
            except (OSError, ValueError):
                continue  # The reader has gone, as with `| head`. The logs still have it.


def report(number: int, text: str) -> None:
    """Writes the runtime's own message, after the output that led to it."""
    flush()
    _sink(number, "stderr", text)


class Pipes:
    """A proc's side: marks its output with the cell that it is for."""

    def __init__(self) -> None:
        self._fds = (os.dup(1), os.dup(2))  # The user may redirect the originals.
        self._stdout = sys.stdout
        self.context = 0

    def enter(self, number: int) -> None:
        """For a cell other than `context`."""
        self.context = number
        native.flush_c_output()
        for fd in self._fds:
            os.write(fd, native.context_marker(number))

    def flush(self) -> None:
        if not self._stdout.closed:
            self._stdout.flush()


pipes: Pipes | None = None


def _forget_in_child() -> None:
    global _node, _lock
    _node, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_in_child)
