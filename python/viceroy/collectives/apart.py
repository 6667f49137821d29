"""Process groups that torch.distributed's registry does not know, and so need no default group.

They are followed, paused and replayed like any other."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from viceroy.collectives import events, groups
from viceroy.collectives.events import Group, known_groups


def announce(world: Group) -> None:
    """Tells the subscribers of a world, whose ranks later groups count in. Nobody waits."""
    groups._announced(world, lambda: None)


def form(group: Group, host: str, port: int, key: str) -> Any:
    """Meets the other members under `key`, in the TCPStore at that address. The group has gloo for
    the CPU, and NCCL where there is a GPU."""
    groups._hook_operators()
    rank, size = group.ranks.index(group.rank), len(group.ranks)

    def connect() -> Any:
        store = dist.PrefixStore(key, dist.TCPStore(host, port, timeout=default_pg_timeout))
        store.set_timeout(groups._LONG)
        made, kinds = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("cpu", store), rank, size, groups._LONG)
        made._set_default_backend(kinds.GLOO)
        made._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
        if group.uses_nccl:
            nccl = dist.ProcessGroupNCCL(dist.PrefixStore("cuda", store), rank, size, groups._LONG)
            made._register_backend(torch.device("cuda"), kinds.NCCL, nccl)
            made._enable_collectives_timing()
        return made

    def make() -> Any:
        if events.server:  # No operator gets as far as a backend.
            return dist.ProcessGroup(dist.HashStore(), rank, size)
        return groups._within_timeout(group, groups._on_this_device(connect))

    if not events.server:
        group.timeout = default_pg_timeout.total_seconds()
        group.uses_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    made = groups._announced(group, make)
    group.process_group = weakref.ref(made)
    known_groups[made] = group
    return made
