"""Keeps a port for torch's store in the proc of a rank 0, from when any rank first asks for it.

It is asked on a lane, while the actor may be importing torch or `viceroy.spmd`. Two threads that
import one package from different ends can fail, so this module needs neither.
"""

import socket

from viceroy._runtime import connection

_held: dict[int, socket.socket] = {}


def reserve(mesh_id: int) -> tuple[str, int]:
    """The socket does not listen, so the store can bind its port, and nothing else is given it."""
    if mesh_id not in _held:
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        _held[mesh_id] = holder
    return connection.current().host_address(), _held[mesh_id].getsockname()[1]


def release(mesh_id: int) -> None:
    if holder := _held.pop(mesh_id, None):
        holder.close()
