"""A proc mesh as the home of tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from viceroy.actor import ProcMesh
from viceroy.tensor import _arguments, _client, _scope, _streams
from viceroy.tensor._client import Place
from viceroy.tensor._commands import Team, contiguous
from viceroy.tensor._tensor import Shard, Tensor


class TensorMesh(ProcMesh):
    """What `tensor.mesh` and `get_active_mesh()` give: a proc mesh, equal to any other of the same
    procs and shape, with the further members that Monarch's has there."""

    @property
    def names(self) -> tuple[str, ...]:
        return self._labels

    def rank(self, dims: str | Sequence[str]) -> Tensor:
        return rank_tensor(self, dims)

    @property
    def ranks(self) -> dict[str, Tensor]:
        return {label: self.rank(label) for label in self._labels}

    def process_idx(self) -> Tensor:
        return self.rank(self._labels)

    def process_group(self, dims: str | Sequence[str]) -> "RemoteProcessGroup":
        return RemoteProcessGroup(dims, self)

    def deactivate(self) -> None:
        """Ends an `activate()` that was not used in a `with`."""
        _scope.deactivate(place_of(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcMesh) and _identity(self) == _identity(other)

    def __hash__(self) -> int:
        return hash(_identity(self))


def _identity(mesh: ProcMesh) -> tuple[Any, ...]:
    return mesh._target.id, mesh._labels, mesh._ranks


def place_of(mesh: ProcMesh) -> Place:
    if not isinstance(mesh, ProcMesh):
        raise TypeError(f"tensors live on a proc mesh or a slice of one, not on {mesh!r}")
    own = object.__new__(TensorMesh)
    vars(own).update(vars(mesh))
    return _client.here().place(own)


def activate(mesh: ProcMesh) -> _scope.Activation:
    return _scope.Activation(place_of(mesh))


def rank_tensor(mesh: ProcMesh, dims: str | Sequence[str]) -> Tensor:
    place, stream = place_of(mesh), _streams.get_active_stream()
    labels = place.check_dims(dims)
    shard = Shard(place, stream, contiguous((), torch.int64, "cpu"))
    place.client.issue(place, "_rank", stream._id, [shard.ref], (), place.layout, labels)
    return Tensor._of(shard)


class RemoteProcessGroup:
    """An argument that a remote function gets as the torch process group of its ranks along
    `dims`."""

    def __init__(self, dims: str | Sequence[str], device_mesh: ProcMesh) -> None:
        self._place = place_of(device_mesh)
        self.dims = self._place.check_dims(dims)
        self.device_mesh = self._place.mesh

    def size(self) -> int:
        return self.device_mesh.size(self.dims)

    def _team(self) -> Team:
        return self._place.layout, self.dims, self._place.client.meeting(self._place)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arguments.reduce(self)

    def __repr__(self) -> str:
        return f"RemoteProcessGroup({list(self.dims)} of {self._place})"
