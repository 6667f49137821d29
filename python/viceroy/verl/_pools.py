"""Gives the nodes of VERL's resource pools a host and GPUs, as Ray's placement groups do."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import ray

from viceroy._native.shape import Slice
from viceroy._runtime.core import ownership
from viceroy.actor import HostMesh, ProcMesh, this_host


@dataclasses.dataclass(eq=False)
class Node:
    """One entry of a pool. The pools that are split or merged from that one share it."""

    size: int
    host: HostMesh | None = None
    first_gpu: int = 0

    @property
    def host_number(self) -> int:
        assert self.host is not None
        return self.host._ranks[0]

    def __deepcopy__(self, memo: Any) -> "Node":
        return self


@dataclasses.dataclass(eq=False)
class PlacementGroups(Sequence[Any]):
    """What VERL splits and merges pools by. Ray reserves them once a group of its own reads one."""

    nodes: list[Node]
    reserve: Callable[[], list[Any]]

    def __getitem__(self, index: Any) -> Any:
        return self.reserve()[index]

    def __len__(self) -> int:
        return len(self.nodes)

    def __add__(self, other: "PlacementGroups") -> "PlacementGroups":
        return PlacementGroups(self.nodes + other.nodes, lambda: [*self, *other])


_holders: dict[int, list[Node]] = {}
"""The nodes whose GPUs each proc mesh uses."""


def _nodes_of(pool: Any) -> list[Node]:
    if isinstance(groups := getattr(pool, "pgs", None), PlacementGroups):
        return groups.nodes
    nodes: list[Node] = vars(pool).setdefault("_viceroy_nodes", [])
    nodes += map(Node, pool.store[len(nodes) :])
    return nodes


def _in_use() -> set[Node]:
    for stopped in _holders.keys() - ownership.owned.keys():
        del _holders[stopped]
    return {node for nodes in _holders.values() for node in nodes}


def _choose_hosts(nodes: list[Node], hosts: HostMesh | None, in_use: set[Node]) -> None:
    if hosts is None:
        for node in nodes:
            node.host = this_host() if node.host is None else node.host
        return
    if len(hosts) not in (1, len(nodes)):
        raise ValueError(
            f"a resource pool needs one host for each of its nodes, or one for all: this one has "
            f"{[node.size for node in nodes]}, and `hosts` has {len(hosts)}"
        )
    for node, number in zip(nodes, itertools.cycle(hosts._ranks.ranks())):
        if node in in_use and node.host_number != number:
            raise ValueError(
                "this resource pool has workers on other hosts: leave `hosts` out to share their "
                "GPUs, or make another pool"
            )
        node.host = hosts._reshaped((), Slice(number, [], []))


def _choose_gpus(node: Node, in_use: set[Node]) -> None:
    taken = {
        other.first_gpu + index
        for other in in_use
        if other.host_number == node.host_number
        for index in range(other.size)
    }
    node.first_gpu = next(
        first for first in itertools.count() if taken.isdisjoint(range(first, first + node.size))
    )


def _spawn_on(places: list[Node], **options: Any) -> tuple[ProcMesh, ProcMesh]:
    """All the procs, and those of them that are ranks. A mesh has as many procs on each host, so
    the first and the last host may have spare ones."""
    runs = [(host, len([*run])) for host, run in itertools.groupby(x.host_number for x in places)]
    numbers, counts = zip(*runs, strict=True)
    (stride, *others), most = {b - a for a, b in itertools.pairwise(numbers)} or {1}, max(counts)
    if others or stride < 0 or any(count < most for count in counts[1:-1]):
        raise ValueError(
            "a group's hosts must form a slice of one host mesh, with as many workers on all but "
            f"the first and the last: this one has {list(counts)} on the hosts {list(numbers)}"
        )
    assert places[0].host is not None
    hosts = places[0].host._reshaped(("hosts",), Slice(numbers[0], [len(numbers)], [stride]))
    procs = hosts.spawn_procs({"gpus": most}, **options).flatten("ranks")
    first = most - counts[0]
    return procs, procs.slice(ranks=slice(first, first + len(places)))


def spawn(
    pool: Any, hosts: HostMesh | None, use_gpu: bool, **options: Any
) -> tuple[ProcMesh, ProcMesh, list[int] | None]:
    """All the procs, those that are ranks, and the GPU of each rank. Groups of one pool share its
    GPUs. Another pool gets those that no running group has."""
    nodes, in_use = _nodes_of(pool), _in_use()
    first = int(getattr(pool, "start_bundle_index", 0))
    seats = [(node, index) for node in nodes for index in range(node.size)]
    if not (seats := seats[first : first + pool.world_size]):
        raise ValueError(f"the resource pool has no workers: its nodes have {pool.store}")
    _choose_hosts(nodes, hosts, in_use)
    procs, ranks = _spawn_on(places := [node for node, _ in seats], **options)
    if not use_gpu:
        return procs, ranks, None
    for node in dict.fromkeys(places):
        if node not in in_use:
            _choose_gpus(node, in_use)
            in_use.add(node)
    _holders[procs._target.id] = places
    return procs, ranks, [node.first_gpu + index for node, index in seats]


def placing(original: Any) -> Any:
    def get_placement_groups(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.pgs, PlacementGroups):
            return self.pgs
        reserve = functools.partial(original, self, *args, **kwargs)
        if ray.is_initialized() or "strategy" in kwargs:  # Only Ray's own group gives one.
            reserve()
        return PlacementGroups(_nodes_of(self), reserve)

    return get_placement_groups


def checking(original: Any) -> Any:
    def check_resource_available(self: Any) -> None:
        """With no Ray cluster to count GPUs in, each worker checks for its own as it starts."""
        if ray.is_initialized():
            original(self)

    return check_resource_available
