"""How the kernel's process begins and ends, leaving no other behind."""

import atexit
import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

# ZeroMQ sends in the background, and cannot say when it has finished.
_SENDING_TIME = 0.1
# After this an exit handler that hangs is cut short.
_EXIT_TIME = 10


def begin() -> None:
    ignore_interrupts()
    # A crash goes to Jupyter's log: descriptor 2 is soon a pipe that only this process reads.
    faulthandler.enable(os.dup(2))
    if int(os.environ.get("JPY_PARENT_PID", 0)) > 1:
        threading.Thread(
            target=_end_with_parent, args=[os.getppid()], name="viceroy-parent", daemon=True
        ).start()


def ignore_interrupts() -> None:
    # Child processes would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda number, frame: None)


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """An interrupt of the main thread meanwhile takes effect at the end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)


def end() -> NoReturn:
    """Runs the exit handlers and exits, without waiting for threads that cells left running."""
    sent = time.monotonic() + _SENDING_TIME
    ignore_interrupts()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_EXIT_TIME)
    atexit._run_exitfuncs()
    time.sleep(max(0, sent - time.monotonic()))
    if _leads_group():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(0, signal.SIGTERM)
    os._exit(0)


def _leads_group() -> bool:
    """Whether the process group is the kernel and its children, as when Jupyter started it."""
    return os.getpgrp() == os.getpid()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    if _leads_group():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
