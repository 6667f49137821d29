"""Moves a plain tensor between DTensor's layouts, and its gradient the other way."""

from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate


def move(tensor: torch.Tensor, mesh: DeviceMesh, old: Any, new: Any, gradient: Any = None) -> Any:
    moved = DTensor.from_local(tensor, mesh, [old], run_check=False).redistribute(mesh, [new])
    return moved.to_local(grad_placements=gradient and [gradient])


def fan_out(tensor: torch.Tensor, mesh: DeviceMesh) -> Any:
    """The same tensor, whose gradient is summed over the ranks."""
    return move(tensor, mesh, Replicate(), Replicate(), Partial())


def summed(tensor: torch.Tensor, mesh: DeviceMesh) -> Any:
    return move(tensor, mesh, Partial(), Replicate())
