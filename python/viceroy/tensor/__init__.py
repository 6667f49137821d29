"""Distributed tensors: torch code on the controller, its arithmetic on every rank of a mesh.

These names are also `viceroy`'s own, as they are `monarch`'s. See docs/tensors.md.

The controller holds shapes (`_tensor`), works out those of each result (`_shapes`), and sends
commands (`_commands`) in batches (`_client`) to one actor a proc (`_worker`).
"""

from typing import TYPE_CHECKING

from viceroy._lazy import lazy_exports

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

# A proc imports only the worker's modules, and this package alone does not import torch.
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "._arguments": ["OpaqueRef"],
        "._fetch": ["fetch_shard", "inspect", "show"],
        "._mesh": ["RemoteProcessGroup"],
        "._moves": ["reduce", "reduce_", "slice_mesh", "to_mesh"],
        "._remote": ["call_on_shard_and_fetch", "remote"],
        "._scope": ["coalescing", "get_active_mesh", "no_mesh"],
        "._streams": ["Stream", "get_active_stream"],
        "._tensor": ["Tensor"],
    },
)
