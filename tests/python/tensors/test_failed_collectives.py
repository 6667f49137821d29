"""A remote function that fails on one rank leaves no other waiting in its collectives."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from viceroy import OpaqueRef, fetch_shard, remote, replay, spmd
from viceroy.actor import ActorError, current_rank

BOTH = ("hosts", "gpus")


def fail_on(*ranks):
    if current_rank().rank in ranks:
        raise ValueError("a bad batch")


@remote(propagate=lambda t, *groups: t)
def total(t, *groups):
    t = t.clone()
    for group in groups:
        dist.all_reduce(t, group=group)
    return t


def before_a_collective(t, *groups):
    fail_on(3)
    return total(t, *groups)


def after_the_collectives(t, *groups):
    t = total(t, *groups)
    fail_on(3)
    return t


def before_a_send(t, group):
    fail_on(3)
    (group.send([t], 0, 0) if group.rank() else group.recv([t.clone()], 1, 0)).wait()
    return t


def while_a_peer_has_not_waited(t, group):
    fail_on(3)
    dist.all_reduce(t.clone(), group=group, async_op=True)
    return t


def while_a_peer_catches_the_error(t, *groups):
    with contextlib.suppress(RuntimeError):
        before_a_collective(t, *groups)
    return t


def assert_unharmed(x, groups):
    count = torch.tensor([each.size() for each in groups]).prod()
    assert fetch_shard(x, hosts=1, gpus=1).get(60) == 1
    assert fetch_shard(total(x, *groups), hosts=1).get(60) == count
    assert fetch_shard(x.reduce(BOTH)).get(60) == 4


def failure_of(future):
    with pytest.raises(ActorError, match="a bad batch") as raised:
        future.get(60)
    return raised.value


@pytest.fixture
def x(mesh):
    with mesh.activate():
        return torch.ones(1)


@pytest.mark.parametrize(
    ("function", "dims"),
    [
        (before_a_collective, [BOTH]),
        (before_a_collective, BOTH),
        (after_the_collectives, [BOTH]),
        (before_a_send, ["gpus"]),
        (while_a_peer_has_not_waited, [BOTH]),
        (while_a_peer_catches_the_error, BOTH),
    ],
)
def test_the_rank_that_raised_is_named_and_the_groups_work_again(x, function, dims):
    groups = [x.mesh.process_group(each) for each in dims]
    result = remote(function, propagate=lambda t, *groups: t)(x, *groups)
    assert_unharmed(x, groups)
    assert failure_of(fetch_shard(result)).ranks == [3]
    waiter = result.slice_mesh(hosts=1, gpus=0).to_mesh(x.mesh)
    assert failure_of(fetch_shard(waiter)).ranks == [3]


def test_a_call_that_is_waited_for_raises_the_first_error_and_replays(spawn_procs):
    procs = spawn_procs({"hosts": 2, "gpus": 2})
    with procs.activate():
        x = torch.ones(1)
    group = x.mesh.process_group(BOTH)
    error = failure_of(remote(before_a_collective).call(x, group))
    assert error.ranks == [3] and replay.run(error.trace).outcome == "reproduced"
    with pytest.raises(ActorError, match="a bad batch"):
        remote(before_a_collective)(x, group)  # To learn its result's shape.
    assert_unharmed(x, [group])


def test_a_group_that_an_opaque_ref_holds(x):
    group = x.mesh.process_group(BOTH)
    held = remote(lambda _, group: OpaqueRef(group))(x, group)
    use = remote(lambda t, held, ranks: fail_on(*ranks) or total(t, held.value))
    assert failure_of(use.call(x, held, range(4))).ranks == [0, 1, 2, 3]
    assert list(use.call(x, held, []).get(60).values()) == [4] * 4
    assert failure_of(use.call(x, held, [2])).ranks == [2]
    with pytest.raises(ActorError, match="a remote function has failed on rank 2"):
        use.call(x, held, []).get(60)
    assert_unharmed(x, [group])


def test_ranks_that_leave_a_collective_unmatched_are_told(x):
    @remote
    def uneven(t, group):
        if group.rank() == 0:
            dist.all_reduce(t.clone(), group=group, async_op=True)

    group = x.mesh.process_group(BOTH)
    with pytest.raises(ActorError, match="different numbers of collectives"):
        uneven.call(x, group).get(60)
    assert_unharmed(x, [group])


@pytest.mark.parametrize("spoiled", [False, True], ids=["it raises", "its argument is spoiled"])
def test_a_wait_in_a_group_of_the_users_ends_too(spawn_procs, spoiled):
    @remote(propagate=lambda t, ranks, dims: t)
    def summed(t, ranks, dims):
        fail_on(*ranks)
        return total(t, *(spmd.device_mesh(device_type="cpu").get_group(dim) for dim in dims))

    procs = spawn_procs({"hosts": 2, "gpus": 2})
    with procs.activate():
        x = torch.ones(1)
    assert fetch_shard(summed(x, [], BOTH)).get(60) == 4
    assert failure_of(fetch_shard(summed(x, [3], []))).ranks == [3]
    assert failure_of(summed.call(x, range(4), BOTH)).ranks == [0, 1, 2, 3]
    assert fetch_shard(summed(x, [], BOTH)).get(60) == 4  # Nobody waited, so the groups are whole.

    result = summed(summed(x, [3], []), [], BOTH) if spoiled else summed(x, [3], BOTH)
    later = summed(2 * x, [], BOTH)
    assert fetch_shard(x.reduce(BOTH)).get(60) == 4
    assert 3 in failure_of(fetch_shard(result)).ranks
    with pytest.raises(ActorError, match="has failed on rank 3; make the group again"):
        fetch_shard(later).get(60)


def test_a_later_collective_is_not_paired_with_one_that_a_peer_has_left_waiting(spawn_procs):
    @remote(propagate=lambda t, ranks, wait: t)
    def summed(t, ranks, wait):
        group = spmd.device_mesh(device_type="cpu").get_group()
        fail_on(*ranks)
        dist.all_reduce(t := t.clone(), group=group, async_op=not wait)
        return t

    procs = spawn_procs(2)
    with procs.activate():
        x = torch.ones(1)
    summed(x, [1], False)
    with pytest.raises(ActorError, match="has failed on rank 1; make the group again"):
        fetch_shard(summed(2 * x, [], True)).get(60)
