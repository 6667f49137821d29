"""A worker's communication: its process groups, and the collectives behind `reduce` and `to_mesh`.

The groups are apart from torch.distributed's default one, which stays the user's to make."""

import functools
import hashlib
import math
import pickle
import socket
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from viceroy._runtime import connection
from viceroy.collectives import Group, apart
from viceroy.tensor._commands import Form, Layout, Meeting, Member, Team, contiguous
from viceroy.tensor._failures import Origin

REDUCTIONS = ("stack", "sum", "avg", "product", "min", "max", "band", "bor", "bxor")
_LARGEST_BUCKET = 1 << 20  # Bytes.


@functools.cache
def _store() -> Any:
    host = connection.current().host_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)  # torch would take every interface.
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def open_store() -> tuple[str, int]:
    """The address of this proc's store, through which groups form."""
    return _store().host, _store().port


class Groups:
    def __init__(self, me: Member, world_size: int) -> None:
        self._me = me
        self._world_size = world_size
        self._has_world = False
        self._made: dict[tuple[Member, ...], tuple[int, Any]] = {}

    def along(self, team: Team) -> Any:
        return self.of(_members(team[0], team[1], self._me), team[2])

    def of(self, members: tuple[Member, ...], meeting: Meeting) -> Any:
        """The first time, it waits for the other members."""
        restarts, group = self._made.get(members, (None, None))
        if restarts != meeting.restarts:
            group = self._form(members, meeting)
            self._made[members] = (meeting.restarts, group)
        return group

    def _form(self, members: tuple[Member, ...], meeting: Meeting) -> Any:
        workers, rank = self._me
        key = hashlib.sha256(repr((members, meeting.restarts)).encode()).hexdigest()[:12]
        # The ledger knows one world a proc. That is this mesh, unless the user has made another.
        followed = all(each[0] == workers for each in members) and not dist.is_initialized()
        if followed and not self._has_world:
            self._has_world = True
            world = tuple(range(self._world_size))
            apart.announce(Group("world", world, rank, "gloo", None, f"the mesh {workers:x}"))
        if followed:
            described = Group(key, tuple(each[1] for each in members), rank, "gloo", None)
        else:
            described = Group("", tuple(range(len(members))), members.index(self._me), "gloo", None)
        return apart.form(described, meeting.host, meeting.port, key)


@functools.lru_cache(maxsize=256)
def _members(layout: Layout, dims: tuple[str, ...], me: Member) -> tuple[Member, ...]:
    return tuple(layout.along(dims, layout.point_of(me) or {}))


@functools.lru_cache(maxsize=256)
def routes(source: Layout, target: Layout, me: Member) -> list[tuple[tuple[Member, ...], bool]]:
    """The broadcasts of a `to_mesh` that this rank is in: the members, with the sender first, and
    whether this rank keeps the value. All ranks take them in the order of their senders."""
    wider = [label for label in target.labels if label not in source.labels]
    found = {}
    for point in (source.point_of(me), target.point_of(me)):
        if point is not None:
            sender, receivers = source.member_at(point), target.along(wider, point)
            found[sender] = (tuple(dict.fromkeys([sender, *receivers])), me in receivers)
    return [found[sender] for sender in sorted(found)]


def agree(group: Any, mine: Origin | None) -> Origin | None:
    """The first failure among the group's ranks. It precedes each exchange, so that a rank which
    has nothing to give neither leaves its peers waiting nor feeds them rubbish."""
    if group.size() == 1:
        return mine
    first = torch.tensor([group.size() if mine is None else group.rank()])
    dist.all_reduce(first, dist.ReduceOp.MIN, group)
    if (teller := int(first)) == group.size():
        return None
    told = torch.tensor(list(pickle.dumps(mine)), dtype=torch.uint8)
    length = torch.tensor([len(told)])
    group.broadcast(length, teller).wait()
    if teller != group.rank():
        told = torch.empty(int(length), dtype=torch.uint8)
    group.broadcast(told, teller).wait()
    origin: Origin = pickle.loads(bytes(told.tolist()))
    return origin


def bucket_for(forms: Sequence[Form], reduction: str, scatter: bool) -> Form | None:
    """For sums so small that `agree` would be much of their cost: they all go in one tensor, with a
    last element that counts the ranks that have failed. On a GPU, reading that would stall."""
    dtype, count = forms[0].dtype, sum(math.prod(each.shape) for each in forms)
    fits = (
        reduction in ("sum", "avg")
        and not scatter
        and dtype in (torch.float32, torch.float64)
        and all((each.dtype, each.device) == (dtype, "cpu") for each in forms)
        and count * dtype.itemsize <= _LARGEST_BUCKET
    )
    return contiguous([count + 1], dtype, "cpu") if fits else None


def reduce_in_bucket(
    group: Any, tensors: Sequence[Any], bucket: Form, reduction: str
) -> list[Any] | None:
    """Views of the results, or None if any rank has a None among its tensors."""
    if any(each is None for each in tensors):
        flat = torch.ones(bucket.shape, dtype=bucket.dtype)
    else:
        flat = torch.cat([*(each.reshape(-1) for each in tensors), tensors[0].new_zeros(1)])
    reduce(group, flat, flat, reduction, False)
    if flat[-1]:
        return None
    parts = flat[:-1].split([each.numel() for each in tensors])
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]


def _as_bytes(tensor: Any) -> Any:
    """For what only moves data, which backends then take in any dtype."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def packed(tensor: Any) -> Any:
    return tensor.resolve_conj().resolve_neg().contiguous()


def broadcast(group: Any, tensors: Sequence[Any]) -> None:
    for tensor in tensors:
        if tensor.numel():
            group.broadcast(_as_bytes(tensor), 0).wait()


def room_for(tensor: Any, size: int, reduction: str, scatter: bool, in_place: bool) -> Any:
    """The input and output of `reduce`. Only this allocates, so it comes before `agree`."""
    given = packed(tensor)
    if reduction == "stack":
        return given, given.new_empty(given.shape if scatter else (size, *given.shape))
    if scatter:
        return given, given.new_empty(given.shape[1:])
    output = given.clone() if given is tensor and not in_place else given
    return output, output


def reduce(group: Any, given: Any, output: Any, reduction: str, scatter: bool) -> None:
    if not given.numel():
        return
    if reduction == "stack" and scatter:
        dist.all_to_all_single(_as_bytes(output), _as_bytes(given), group=group)
        return
    if reduction == "stack":
        group._allgather_base(_as_bytes(output), _as_bytes(given)).wait()
        return
    operation = getattr(dist.ReduceOp, "SUM" if reduction == "avg" else reduction.upper())
    if given.is_complex():
        given, output = torch.view_as_real(given), torch.view_as_real(output)
    if scatter:
        options = dist.ReduceScatterOptions()
        options.reduceOp = operation
        group._reduce_scatter_base(output.view(-1), given.view(-1), options).wait()
    else:
        dist.all_reduce(output, operation, group)
    if reduction == "avg":
        output /= group.size()
