"""Runs adapters in the controller, beside its debug session."""

import atexit
import contextlib
import os
import socket
import threading
from collections.abc import Callable

from viceroy._dap.program import Program
from viceroy._debugger import sockets
from viceroy._debugger.session import server
from viceroy._native import dap


def adapter(send: Callable[[str], None], one_thread: bool = False) -> dap.Adapter:
    """An adapter with no socket, which `send`s its events as JSON. Close it before exit."""
    return dap.Adapter(server.session(), send, Program().ask, one_thread)


def serve(peer: socket.socket, program: Program, replayed: str = "") -> None:
    """Serves `viceroy dap` from a thread. If that end leaves first, `program.on_hang_up` is called
    while its threads are still stopped."""
    session = server.session()
    exiting = threading.Event()
    pid = os.getpid()

    def run() -> None:
        dap.serve(session, peer.dup().detach(), program.ask, replayed)
        # Not just closed: forked workers may hold copies.
        peer.shutdown(socket.SHUT_RDWR)
        peer.close()
        if not exiting.is_set():
            atexit.unregister(stop)

    def stop() -> None:
        """The adapter's threads call Python, so they must end before the interpreter does."""
        if os.getpid() == pid:
            exiting.set()
            program.on_hang_up = None
            for how in (socket.SHUT_RD, socket.SHUT_RDWR):
                with contextlib.suppress(OSError):
                    peer.shutdown(how)
                thread.join(5)

    thread = threading.Thread(target=run, name="viceroy-dap", daemon=True)
    atexit.register(stop)
    thread.start()


def inherited(descriptor: str) -> socket.socket:
    """The socket to the `viceroy dap` that launched this process."""
    peer = socket.socket(fileno=int(descriptor))
    peer.set_inheritable(False)
    return peer


def call_back(path: str) -> None:
    """Serves the `viceroy dap` that listens at `path`."""
    serve(sockets.connect(path), Program())
