"""What a training loop calls. All that other replicas decide is recorded, so a rank can be
replayed by itself."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from viceroy import _torch
from viceroy._runtime.core import hooks, instance
from viceroy.fault_tolerance._services import known

if TYPE_CHECKING:
    from viceroy.fault_tolerance._member import Member

_BUCKET_BYTES = 32 << 20


class Replica:
    """A rank's part in `ReplicaGroups`. Make one in the constructor of their class.

    Each argument has `state_dict` and `load_state_dict`, as a model, an optimizer and a schedule
    do. Together they are what a restarted replica gets from a peer.
    """

    _is_last_step = False  # A default, since the checkpoints of older traces lack it.

    def __init__(self, /, **state: Any) -> None:
        import torch

        for name, part in state.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise TypeError(
                    f"{name} ({type(part).__name__}) cannot be copied from a peer: it needs the "
                    "methods state_dict and load_state_dict"
                )
        self._state = state
        self._modules = [part for part in state.values() if isinstance(part, torch.nn.Module)]
        if not (parameters := self._parameters()):
            raise ValueError("give the model to train, as in Replica(model=model, optimizer=...)")
        connect = functools.partial(_connect, parameters[0].device, self._get_state)
        self.index = instance.here().link.outside("place among the replicas", connect)
        """Which replica this is. A restart keeps it."""
        self.step = 0
        """How many steps have been committed. Set it when you load a checkpoint."""
        self.rank = 0
        """This replica's place among the `size` that take the present step."""
        self.size = 0
        self._in_step = False

    def _parameters(self) -> list[Any]:
        every = (each for module in self._modules for each in module.parameters())
        return list({id(each): each for each in every if each.requires_grad}.values())

    def _get_state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._state.items()}

    def steps(self, until: int) -> Iterator[int]:
        """Gives the number of each step to take, until that many have been committed in all.

        Each is taken by a quorum of the live replicas, of which any that was behind has been
        healed. So numbers jump after a restart, and one comes again if its `commit` failed."""
        while True:
            meeting = _recorded(lambda member: member.meet(self.step))
            for name, state in (meeting.state or {}).items():
                self._state[name].load_state_dict(state)
            self.step, self.rank, self.size = meeting.step, meeting.rank, meeting.size
            if self.step >= until and meeting.complete:
                return
            if meeting.accepted:
                self._in_step, self._is_last_step = True, self.step + 1 >= until
                yield self.step
                if self._in_step:
                    raise RuntimeError(f"step {self.step} has ended without a call of commit()")

    def commit(self) -> bool:
        """Averages the gradients over the replicas. If it returns True, step the optimizer; if not,
        a replica has failed and the gradients are of no use."""
        if not self._in_step:
            raise RuntimeError("call commit() once in each pass of `for step in replica.steps(n)`")
        self._in_step = False
        _average_gradients(self._parameters(), self._is_last_step)
        committed = _recorded(lambda member: member.commit())
        self.step += committed
        return committed

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint: the step, and the state of each argument."""
        return {"step": self.step, "state": self._get_state()}

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        self.step = checkpoint["step"]
        for name, part in self._state.items():
            part.load_state_dict(checkpoint["state"][name])


def _average_gradients(parameters: list[Any], is_last_step: bool) -> None:
    """Every replica must send the same shapes, so a parameter that was not used sends zeros."""
    import torch

    with torch.no_grad():
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        shards = [_torch.local_shard(each.grad) for each in parameters]
        for bucket in _buckets(shards):
            mean = _recorded(operator.methodcaller("average", bucket, is_last_step))
            for shard, part in zip(bucket, mean.split([s.numel() for s in bucket]), strict=True):
                shard.copy_(part.view_as(shard))


def _buckets(tensors: list[Any]) -> Iterator[list[Any]]:
    for dtype in dict.fromkeys(each.dtype for each in tensors):
        bucket, size = [], 0
        for tensor in (each for each in tensors if each.dtype == dtype):
            bucket.append(tensor)
            if (size := size + tensor.nbytes) >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket


def _recorded[T](ask: Callable[["Member"], T]) -> T:
    """A replay has no member, and gets the answer from its trace."""

    def fetch() -> T:
        assert known.member is not None
        return ask(known.member)

    return instance.here().link.outside(hooks.REPLICAS_INPUT, fetch)


def _connect(device: Any, get_state: Callable[[], dict[str, Any]]) -> int:
    if known.place is None:
        raise RuntimeError("a Replica belongs in an actor that ReplicaGroups has started")
    if known.member is not None:
        raise RuntimeError("this rank has a Replica already; give all its state to that one")
    from viceroy.fault_tolerance._member import Member

    known.member = Member(known.place, device, get_state)
    return known.place.index
