"""What `parallelize` tells its user: why it refuses a model or a mesh, and how it splits one."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from viceroy.spmd import _meta, _pipeline, _sequence, _structure, _tensor_plan
from viceroy.spmd._structure import CannotSplit, Stack, size_of

DIMENSIONS = ("dp", "tp", "pp")


def size_of_dimension(mesh: DeviceMesh, name: str) -> int:
    return int(dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)).get(name, 1))


def check(model: Any, mesh: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module first, not {type(model).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"parallelize takes a DeviceMesh, not {type(mesh).__name__}: call it in an actor, "
            "as parallelize(model, viceroy.spmd.device_mesh())"
        )
    if not mesh.mesh_dim_names:
        raise ValueError(
            "the mesh's dimensions have no names: give it mesh_dim_names of dp, tp, pp"
        )
    if unknown := [name for name in mesh.mesh_dim_names if name not in DIMENSIONS]:
        free = next((name for name in DIMENSIONS if name not in mesh.mesh_dim_names), "dp")
        raise ValueError(
            f"parallelize does not know the dimension {unknown[0]!r}; it knows dp, tp and pp. "
            f'Name it so in spawn_procs, or spawn the actors on procs.rename({unknown[0]}="{free}")'
        )
    name, parameters = type(model).__name__, list(model.parameters())
    wrapped = isinstance(model, nn.parallel.DistributedDataParallel)
    if wrapped or "_viceroy_split" in vars(model) or DTensor in map(type, parameters):
        raise CannotSplit(f"this {name} is parallel already: pass the plain model, once")
    if not parameters:
        raise CannotSplit(f"{name} has no parameters to split: pass the module that holds them")
    if any(map(nn.parameter.is_lazy, parameters)):
        raise CannotSplit(f"{name} has lazy parameters, with no shape yet: run it once first")
    _meta.check(model)


def check_depth(model: nn.Module, stacks: list[Stack], stages: int) -> None:
    name = type(model).__name__
    if not stacks:
        raise CannotSplit(
            f"pp={stages} cuts a model between its blocks, and {name} has none: make its repeated "
            "layers one module, and keep those in an nn.ModuleList; or use dp"
        )
    if (depth := len(_structure.largest(stacks))) < stages:
        raise CannotSplit(
            f"pp={stages} needs a block for each stage, and {name} has {depth}: make pp at most "
            f"{depth}, and give the other ranks to dp"
        )


def check_width(model: nn.Module, plans: dict[str, _tensor_plan.BlockPlan], size: int) -> None:
    if not any(plan.groups or plan.attentions for plan in plans.values()):
        raise CannotSplit(
            f"tp={size} splits attention and linear layers that feed each other, and "
            f"{type(model).__name__} has none whose width is a multiple of {size}: choose a tp "
            "that divides its widths, or use dp"
        )


def describe(
    model: nn.Module,
    mesh: DeviceMesh,
    stacks: list[Stack],
    stages: _pipeline.Plan | None,
    tensors: dict[str, _tensor_plan.BlockPlan] | None,
    outer: dict[str, int],
    sequence: _sequence.Plan | None,
) -> Iterator[str]:
    sizes = ", ".join(f"{name}={size_of_dimension(mesh, name)}" for name in mesh.mesh_dim_names)
    count = size_of(model.parameters())
    yield f"{type(model).__name__}, {count:,} parameters, on {sizes} ({mesh.device_type})"
    if stages:
        inside = tuple(f"{name}." for names in stages.blocks for name in names)
        for stage, names in enumerate(stages.blocks):
            held = [name for name, holders in stages.holders.items() if stage in holders]
            outside = [name for name in held if not name.startswith(inside)]
            layers = dict.fromkeys(name.rpartition(".")[0] or name for name in outside)
            yield f"  pp  stage {stage}: {', '.join([_structure.describe(names), *layers])}"
    for stack in (stacks or [{"": model}]) if tensors else ():
        assert tensors is not None
        for plan, alike in itertools.groupby(stack, tensors.__getitem__):
            place = _structure.describe(list(alike)) or "the model"
            yield from (f"  tp  {place}: {line}" for line in plan.describe())
    for name, axis in outer.items():
        yield f"  tp  {name} by {'width' if axis else 'columns'}"
    if sequence:
        yield "  tp  the sequence by tokens, in norms and in what the backward pass needs"
        if sequence.whole:
            yield f"  tp  {_structure.name_some(sequence.whole)}: on the whole sequence"
    if tensors:
        yield "  tp  the rest is whole on every rank"
    if size_of_dimension(mesh, "dp") > 1:
        units = [f"each of {_structure.describe(list(stack))}" for stack in stacks]
        yield f"  dp  FSDP shards {', '.join(units) + ', and the rest' if units else 'it as one'}"
