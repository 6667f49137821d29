"""Reaches agents through a jump host, with a local socket that ssh forwards to each."""

import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from viceroy import config
from viceroy._runtime.machine import folders

# ssh keeps the first value of an option, so the user's win over these.
_OPTIONS = (
    "BatchMode=yes",
    "ExitOnForwardFailure=yes",
    "ServerAliveInterval=15",
    "ControlPath=none",
)
# ssh makes its sockets once it has logged in. If it then loses its connection, it gets three tries
# to log in again. All ends when this process does and so closes the input of the shell, which leads
# a process group.
_UNTIL_INPUT_ENDS = """
exec 3<&0 </dev/null
trap 'rm -rf "$0"; kill 0' EXIT
trap exit TERM
{ read _ <&3; kill 0; } &
tries=1
while [ $((tries -= 1)) -ge 0 ]; do
  ssh "$@" & wait $!
  if rm "$0"/* 2>/dev/null; then tries=3; elif [ $tries -gt 0 ]; then sleep 0.5; fi
done
"""

_login: list[str] = []
_tunnels: dict[str, tuple[str, subprocess.Popen[bytes]]] = {}  # By the agent's address.


def choose(address: str, ssh_args: Sequence[str]) -> None:
    if not re.fullmatch(r"ssh://[^\s/-][^\s/]*/?", str(address)):
        raise ValueError(
            f"{address!r} is not a gateway: write ssh://HOST or ssh://USER@HOST:PORT. Agents that "
            "this machine can reach need none, since a controller only dials out"
        )
    words = shlex.split(ssh_args) if isinstance(ssh_args, str) else list(ssh_args)
    login = [*words, *(f"-o{each}" for each in _OPTIONS), "-N", address]
    if login != _login and any(tunnel.poll() is None for _, tunnel in _tunnels.values()):
        raise RuntimeError(f"hosts are attached already, through {_login[-1]}")
    _login[:] = login


def routes_to(agents: list[str]) -> list[str]:
    """What to dial for each."""
    if not _login:
        return agents
    far = [each for each in agents if each.startswith("tcp://")]
    if new := [
        each for each in far if each not in _tunnels or _tunnels[each][1].poll() is not None
    ]:
        _open(new)
    return [_tunnels[each][0] if each in far else each for each in agents]


def _open(agents: list[str]) -> None:
    folder = Path(tempfile.mkdtemp(prefix=f"ssh-{os.getpid()}-", dir=folders.base()))
    # Errors name a host by its socket. The number keeps apart what the cut makes equal.
    names = [re.sub(r"[^\w.]+", "-", each.removeprefix("tcp://"))[:32] for each in agents]
    sockets = [folder / f"{name}-{number}" for number, name in enumerate(names)]
    forwards = [
        f"-L{path}:{each.removeprefix('tcp://')}"
        for path, each in zip(sockets, agents, strict=True)
    ]
    with tempfile.TemporaryFile() as errors:
        tunnel = subprocess.Popen(
            ["/bin/sh", "-c", _UNTIL_INPUT_ENDS, folder, *forwards, *_login],
            stdin=subprocess.PIPE,
            stdout=errors,
            stderr=errors,
            start_new_session=True,  # Ctrl-C is not for it.
        )
        deadline = time.monotonic() + config.seconds("host_spawn_ready_timeout")
        while not sockets[-1].exists():  # ssh makes them once it has logged in.
            if tunnel.poll() is not None or time.monotonic() > deadline:
                tunnel.communicate()
                errors.seek(0)
                why = errors.read().decode(errors="replace").strip() or "it did not answer in time"
                raise ConnectionError(f"cannot log in to the gateway {_login[-1]}: {why}")
            time.sleep(0.02)
    _tunnels.update(
        {each: (f"ipc://{path}", tunnel) for each, path in zip(agents, sockets, strict=True)}
    )
