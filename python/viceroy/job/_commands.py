"""Running other programs on hosts: a command on each, or a shell on one."""

import builtins
import contextlib
import contextvars
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from viceroy.actor import Actor, Channel, Future, HostMesh, Port, ProcMesh, context, endpoint


def _shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code


class _Runner(Actor):
    @endpoint
    def run(
        self, command: list[str], env: dict[str, str], workdir: str | None, output_dir: str | None
    ) -> int:
        with contextlib.ExitStack() as files:
            stdout = stderr = None
            if output_dir is not None:
                point = context().message_rank
                folder = Path(output_dir)
                if point.extent.nelements > 1:  # They may share a host, or a filesystem.
                    folder /= "_".join(f"{label}_{index}" for label, index in point.items())
                folder.mkdir(parents=True, exist_ok=True)
                stdout, stderr = (
                    files.enter_context(open(folder / name, "wb"))
                    for name in ("stdout.txt", "stderr.txt")
                )
            try:
                done = subprocess.run(
                    command, env=os.environ | env, cwd=workdir, stdout=stdout, stderr=stderr
                )
            except OSError as error:
                if error.filename != command[0]:
                    raise
                # As in Monarch, a program that cannot be run gets a shell's message and status.
                message = f"{command[0]}: {error.strerror}\n"
                os.write(stderr.fileno() if stderr else 2, os.fsencode(message))
                return 127 if isinstance(error, FileNotFoundError) else 126
        return _shell_status(done.returncode)


def _nothing() -> None:
    """As a bootstrap, it gets procs that have not waited for torch to load."""


def exec_command(
    host_mesh: HostMesh,
    cmd: Sequence[str],
    env: Mapping[str, str] | None = None,
    workdir: str | None = None,
    output_dir: str | None = None,
    rank: int | None = None,
    point: Mapping[str, int] | None = None,
    per_host: Mapping[str, int] | None = None,
) -> Future[int]:
    """Starts `cmd` on each host, or `per_host` times on each. Gives the highest exit status.

    `rank` or `point` picks some of those. With `output_dir`, the output goes to stdout.txt and
    stderr.txt there, in a folder for each rank if there are several."""
    if isinstance(cmd, str) or not cmd:
        raise TypeError(f"cmd is a list of a program and its arguments, not {cmd!r}")
    if rank is not None and point is not None:
        raise ValueError("give rank or point, not both")
    procs = host_mesh.spawn_procs(per_host, _nothing, "command")
    try:
        chosen = procs.slice(**point or {}) if rank is None else procs.flatten("r").slice(r=rank)
    except (TypeError, IndexError):
        procs.stop().get()
        raise
    runners = chosen.spawn("command", _Runner)
    statuses = runners.run.call(list(cmd), dict(env or {}), workdir, output_dir)

    port, outcome = Channel[int].open(once=True)

    def finish() -> None:
        error = statuses.exception()
        procs.stop(timeout=0 if error else None).exception()
        if error:
            port.exception(error)
        else:
            port.send(max(statuses.get().values()))

    # No daemon: as in Monarch, a command that nobody waits for still runs to its end.
    threading.Thread(target=contextvars.copy_context().run, args=[finish]).start()
    return outcome.recv()


class _Terminal(Actor):
    """A shell on a pseudo-terminal, or with no `size` on a socket, which can pass on the end of a
    pipe's input. Sends what the shell writes, and at last its exit status."""

    def __init__(
        self, screen: Port[bytes | int], env: dict[str, str], workdir: str | None, size: bytes
    ) -> None:
        self._screen, self._env, self._workdir, self._size = screen, env, workdir, size

    @endpoint
    def start(self) -> None:
        environment = os.environ | self._env
        program = environment.get("SHELL") or "sh"
        if self._size:
            self._master, slave = os.openpty()
            self.resize(self._size)
            # Opening its terminal by name makes it the new session's controlling one.
            words = ['exec "$0" -i <>"$1" >&0 2>&0', program, os.ttyname(slave)]
        else:
            self._socket, theirs = socket.socketpair()
            self._master, slave = self._socket.fileno(), theirs.detach()
            words = ['exec "$0" >&0 2>&0', program]
        process = subprocess.Popen(
            ["sh", "-c", *words],
            stdin=slave,
            env=environment,
            cwd=self._workdir,
            start_new_session=True,
        )
        os.close(slave)
        threading.Thread(target=self._relay, args=[process], daemon=True).start()

    def _relay(self, process: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(OSError):  # EIO is how it says that the other side has closed.
            while True:
                if select.select([self._master], [], [], 0.2)[0]:
                    if not (written := os.read(self._master, 65536)):
                        break
                    self._screen.send(written)
                elif process.poll() is not None:
                    break  # What it left in the background still has the terminal.
        self._screen.send(_shell_status(process.wait()))

    @endpoint
    def type(self, keys: bytes) -> None:
        with contextlib.suppress(OSError):
            while keys:
                keys = keys[os.write(self._master, keys) :]

    @endpoint
    def end_input(self) -> None:
        if not self._size:
            self._socket.shutdown(socket.SHUT_WR)

    @endpoint
    def resize(self, size: bytes) -> None:
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, size)


def shell(
    host_mesh_singleton: HostMesh,
    *,
    env: Mapping[str, str] | None = None,
    workdir: str | None = None,
) -> int:
    """Runs an interactive shell on one host, on this terminal. Returns its exit status.

    If standard input is a pipe or a file, the shell runs what that holds."""
    if len(host_mesh_singleton) != 1:
        raise ValueError(
            f"shell requires a singleton HostMesh; slice the mesh, of {len(host_mesh_singleton)} "
            "hosts, to one"
        )
    if not os.isatty(0) and hasattr(builtins, "__IPYTHON__"):
        raise RuntimeError("shell needs a terminal; in a notebook, use exec_command")
    procs = host_mesh_singleton.spawn_procs(None, _nothing, "shell")
    try:
        return _converse(procs, {"TERM": os.environ.get("TERM", "dumb"), **(env or {})}, workdir)
    finally:
        procs.stop(timeout=1).get()


def _window() -> bytes:
    return fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)) if os.isatty(0) else b""


def _converse(procs: ProcMesh, env: dict[str, str], workdir: str | None) -> int:
    screen, shown = Channel[bytes | int].open()
    terminal = procs.spawn("shell", _Terminal, screen, env, workdir, _window())
    terminal.start.call_one().get()
    with _raw_mode(terminal) if os.isatty(0) else contextlib.nullcontext(), _keyboard(terminal):
        next_output = shown.recv()
        while True:
            try:
                output = next_output.get(5)
            except TimeoutError:
                terminal.type.call_one(b"").get()  # Raises if its host has gone.
                continue
            if isinstance(output, int):
                return output
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
            next_output = shown.recv()


@contextlib.contextmanager
def _raw_mode(terminal: Any) -> Iterator[None]:
    """Meanwhile Ctrl-C is a key like any, and each change of the window goes to `terminal`."""
    modes = tty.setraw(0, termios.TCSANOW)
    handler = signal.signal(signal.SIGWINCH, lambda *_: terminal.resize.broadcast(_window()))
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, handler)
        termios.tcsetattr(0, termios.TCSADRAIN, modes)


@contextlib.contextmanager
def _keyboard(terminal: Any) -> Iterator[None]:
    """Meanwhile standard input goes to `terminal`."""
    over, end = os.pipe()

    def relay() -> None:
        while over not in select.select([0, over], [], [])[0]:
            if not (keys := os.read(0, 4096)):
                terminal.end_input.broadcast()
                return
            terminal.type.broadcast(keys)

    typist = threading.Thread(target=relay, name="viceroy-keyboard", daemon=True)
    typist.start()
    try:
        yield
    finally:
        os.close(end)
        typist.join()
        os.close(over)
