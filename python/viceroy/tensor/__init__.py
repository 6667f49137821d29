"""Distributed tensors: torch code on the controller, its arithmetic on every rank of a mesh.

These names are also `viceroy`'s own, as they are `monarch`'s. See docs/tensors.md.

The controller holds shapes (`_tensor`), works out those of each result (`_shapes`), and sends
commands (`_commands`) in batches (`_client`) to one actor a proc (`_worker`).
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from viceroy.tensor._arguments import OpaqueRef
    from viceroy.tensor._fetch import fetch_shard, inspect, show
    from viceroy.tensor._mesh import RemoteProcessGroup
    from viceroy.tensor._moves import reduce, reduce_, slice_mesh, to_mesh
    from viceroy.tensor._remote import call_on_shard_and_fetch, remote
    from viceroy.tensor._scope import coalescing, get_active_mesh, no_mesh
    from viceroy.tensor._streams import Stream, get_active_stream
    from viceroy.tensor._tensor import Tensor

__all__ = [
    "OpaqueRef",
    "RemoteProcessGroup",
    "Stream",
    "Tensor",
    "call_on_shard_and_fetch",
    "coalescing",
    "fetch_shard",
    "get_active_mesh",
    "get_active_stream",
    "inspect",
    "no_mesh",
    "reduce",
    "reduce_",
    "remote",
    "show",
    "slice_mesh",
    "to_mesh",
]

_HOMES = {
    **dict.fromkeys(("fetch_shard", "inspect", "show"), "_fetch"),
    **dict.fromkeys(("reduce", "reduce_", "slice_mesh", "to_mesh"), "_moves"),
    **dict.fromkeys(("call_on_shard_and_fetch", "remote"), "_remote"),
    **dict.fromkeys(("coalescing", "get_active_mesh", "no_mesh"), "_scope"),
    **dict.fromkeys(("Stream", "get_active_stream"), "_streams"),
    "OpaqueRef": "_arguments",
    "RemoteProcessGroup": "_mesh",
    "Tensor": "_tensor",
}


def __getattr__(name: str) -> Any:
    """A proc imports only the worker's modules, and this package alone does not import torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'viceroy.tensor' has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
