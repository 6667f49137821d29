"""Shows the progress of long calls in the controller, and prepares each proc to dump its stacks on
a signal: the last resort, for a rank that keeps the GIL where reading its memory is forbidden."""

import faulthandler
import os
import signal
import threading
from typing import Any

from viceroy._runtime import connection
from viceroy.views.progress import Indicator, Progress

DUMP_SIGNAL = signal.SIGURG  # A process that does not expect it ignores it.
DUMP_FILE = "stack-dumps"

_dump: int | None = None
_indicator = Indicator()


def start_proc() -> None:
    global _dump
    path = os.path.join(connection.current().proc_directory, DUMP_FILE)
    _dump = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(DUMP_SIGNAL, _dump)


def observe(instance: Any, settings: Any) -> None:
    # A dump knows threads by Python's number for them, and the agent by the kernel's.
    if _dump is not None:
        os.write(_dump, b"Actor %#x %d\n" % (threading.get_ident(), threading.get_native_id()))


def waiting(call: Any, seconds: float) -> None:
    if call.expected > 1 and connection.current().role == "controller":
        name = f"{call.target.name}.{call.method}"
        _indicator.update(id(call), Progress(name, call.answered, call.expected, seconds))


def waited(call: Any) -> None:
    _indicator.finish(id(call))
