"""Splits a model along the dimensions of a mesh, and trains the result."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from viceroy import _torch
from viceroy._features import PARALLELIZE
from viceroy._replay.format.tensors import local
from viceroy._replay.inputs.revisions import revised
from viceroy._torch import pytree
from viceroy.spmd import (
    _messages,
    _meta,
    _pipeline,
    _probe,
    _sequence,
    _structure,
    _tensor_parallel,
    _tensor_plan,
    _weights,
)
from viceroy.spmd._calls import Calls
from viceroy.spmd._means import Means
from viceroy.spmd._shares import Share
from viceroy.spmd._structure import CannotSplit
from viceroy.spmd._weighting import NewGradients, Weighting

_BATCHES_COMPARED = 2
_NO_WEIGHTS = (
    "the microbatches or the ranks along dp have different numbers of targets, and the loss does "
    "more with a mean than add and scale it, so their losses cannot add up to the batch's: apply "
    'the function to each item, with reduction="none", and take the mean last'
)
_WHY_DOUBLED = (
    "forward_backward gave the loss function each sample of a microbatch twice, to see whether a "
    "sum in it grows with the batch. Let it take any number of samples, or write the sum as "
    "`x.mean()` or `total / mask.sum()`"
)


@dataclass(eq=False)
class _Split:
    """Kept on the model."""

    #: Those of more than one rank.
    dimensions: dict[str, DeviceMesh]
    device: torch.device
    stage: _pipeline.Stage | None = None
    batches_compared: int = 0
    #: False in the replay of a trace from before shares had their own masks, means their weights,
    #: and every batch a check.
    exact: bool = False
    #: For each loss function, which of its terms are sums over the batch.
    sums: dict[Any, dict[Any, bool]] = field(default_factory=dict)


def parallelize[M: nn.Module](
    model: M,
    mesh: DeviceMesh,
    *,
    example: Any = None,
    weights: str | os.PathLike[str] | None = None,
    init: _meta.Init | None = None,
    split_sequence: bool = True,
) -> M:
    """Splits `model`, in place, along the mesh's dimensions `dp`, `tp` and `pp`, and returns it.

    Call it on every rank, before making the optimizer. All start from the first rank's weights,
    and that rank prints the plan. `example` is a small input for the model's `forward`, if that
    takes neither tokens nor vectors: a tensor, a tuple of arguments, or a dict of keywords.

    Of a model on `meta`, each rank makes only its shards. It reads them from `weights`, which is
    safetensors or a distributed checkpoint. What is not there is initialised as its module would,
    and then by `init(module)`.

    With `split_sequence`, each rank of `tp` stores only its own tokens for the backward pass.
    """
    _torch.require(PARALLELIZE)
    _messages.check(model, mesh)
    sizes = {name: _messages.size_of_dimension(mesh, name) for name in _messages.DIMENSIONS}
    dimensions = {name: mesh[name] for name, size in sizes.items() if size > 1}
    index = torch.cuda.current_device() if mesh.device_type == "cuda" else None
    split = _Split(dimensions, torch.device(mesh.device_type, index))
    stacks = _structure.stacks_in(model)
    blocks = {name: block for stack in stacks for name, block in stack.items()}
    if "pp" in dimensions:
        _messages.check_depth(model, stacks, sizes["pp"])
    stored = None if weights is None else _weights.Weights(weights, model)
    _copy_from_first_rank(model, split)
    split.exact = revised("masks for shares and weights for means")
    is_balanced = revised("balanced stages and split embeddings")
    is_measured = revised("timed stages and a split sequence")

    # Everything is planned before anything is changed, so an error leaves the model whole.
    values = None
    if _meta.has_meta(model):
        values = _meta.Values(model, blocks, init, stored.keys if stored else ())
    stages, tensors, outer, sequence = None, None, {}, None
    with _meta.stand_ins(model) if values else contextlib.nullcontext():
        probe = _probe.Probe(model, example) if dimensions.keys() - {"dp"} else None
        if probe and "pp" in dimensions:
            timed_on = mesh if is_measured else None
            stages = _pipeline.plan(model, stacks, probe, sizes["pp"], is_balanced, timed_on)
        if probe and "tp" in dimensions:
            layers = blocks or {"": model}
            tensors = _tensor_plan.plan(model, layers, probe, sizes["tp"], split.exact)
            _messages.check_width(model, tensors, sizes["tp"])
            outer = (
                _tensor_plan.plan_outer(model, layers, probe, sizes["tp"]) if is_balanced else {}
            )
            if split_sequence and is_measured:
                sequence = _sequence.plan(model, layers, tensors, probe)
    lines = list(_messages.describe(model, mesh, stacks, stages, tensors, outer, sequence))

    for module in model.modules() if probe else ():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # That path reads its layers' weights for itself.
    if stages:
        split.stage = _pipeline.Stage(model, stages, dimensions["pp"], split.device)
        blocks = {name: each for name, each in blocks.items() if model.get_submodule(name) is each}
    if tensors:
        own = {"": model} if "" in tensors else blocks
        _tensor_parallel.apply(model, own, tensors, outer, sequence, dimensions["tp"])
        if split.exact:
            _tensor_parallel.mark_shares(own, tensors)
        _share_generator(dimensions["tp"], split.device)
    if "dp" in dimensions:
        tied = _structure.tied_in(model)
        for block in blocks.values():
            if tied.isdisjoint(block.parameters()):
                fully_shard(block, mesh=dimensions["dp"])
        fully_shard(split.stage or model, mesh=dimensions["dp"])
    elif not values:
        model.to(split.device)
    if values:
        _fill(model, split, values)
    if stored:
        stored.load(model)
    if stored or values:
        lines.append(f"  weights from {stored.path if stored else values and values.describe()}")
    if stored and stored.unused:
        lines.append(f"  not in the model, so not loaded: {_structure.name_some(stored.unused)}")
    if split.stage:
        split.stage.install()
    elif tensors:
        model.register_forward_pre_hook(functools.partial(_on_forward, split), with_kwargs=True)
    vars(model)["_viceroy_split"] = split
    if not any(mesh.get_coordinate()):
        print("\n".join(lines), flush=True)
    return model


def _fill(model: nn.Module, split: _Split, values: _meta.Values) -> None:
    seed = torch.randint(1 << 62, ()).to(split.device)
    for mesh in split.dimensions.values():
        dist.broadcast(seed, group=mesh.get_group(), group_src=0)
    with torch.no_grad():
        unset = values.fill(model, split.stage or model, split.device, int(seed))
    if unset:
        raise CannotSplit(
            f"nothing gives a value to {_structure.name_some(unset)}, which was on the meta "
            "device: build the model anew, and pass init=, a function that sets it when given its "
            'module. Or make it with device="cpu"'
        )


def _copy_from_first_rank(model: nn.Module, split: _Split) -> None:
    """One tensor at a time, since the whole model may not fit on the device."""
    for tensor in (*model.parameters(), *model.buffers()) if split.dimensions else ():
        if tensor.is_meta:
            continue
        copy = tensor.detach().to(split.device).contiguous()
        for mesh in split.dimensions.values():
            dist.broadcast(copy, group=mesh.get_group(), group_src=0)
        if copy.data_ptr() != tensor.data_ptr():
            tensor.data = copy.to(tensor.device)


def _share_generator(mesh: DeviceMesh, device: torch.device) -> None:
    """The ranks of `tp` hold copies of most activations, so they must drop the same ones out."""
    for generator in _generators(device):
        state = generator.get_rng_state().to(device)
        dist.broadcast(state, group=mesh.get_group(), group_src=0)
        generator.set_rng_state(state.cpu())


def _generators(device: torch.device) -> list[Any]:
    return [torch, torch.cuda] if device.type == "cuda" else [torch]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_forward(split: _Split, model: nn.Module, args: Any, kwargs: Any) -> None:
    _begin_pass(split, (args, kwargs))


def _begin_pass(split: _Split, batch: Any) -> None:
    _compare_batches(split, batch)
    if split.exact and "tp" in split.dimensions:  # A rank may have been seeded, or have drawn.
        _share_generator(split.dimensions["tp"], split.device)


def _compare_batches(split: _Split, batch: Any) -> None:
    """Ranks that share a model and not a batch would train it on nonsense, and in silence."""
    if split.batches_compared >= _BATCHES_COMPARED and not split.exact:
        return
    split.batches_compared += 1
    given = [each for each in _probe.tensors_in(batch) if not isinstance(each, Share)]
    tensors = [each.detach().flatten().double().nan_to_num() for each in given]
    weights = [torch.arange(len(each), device=each.device).double().cos() for each in tensors]
    total = sum(float(each @ weight) for each, weight in zip(tensors, weights, strict=True))
    total = 0 if math.isnan(total) else total
    for name in ("tp", "pp"):
        if mesh := split.dimensions.get(name):
            extremes = torch.tensor([total, -total], dtype=torch.float64, device=split.device)
            dist.all_reduce(extremes, dist.ReduceOp.MAX, group=mesh.get_group())
            if not math.isclose(extremes[0], -extremes[1], rel_tol=1e-9, abs_tol=1e-9):
                split.batches_compared = 0
                raise ValueError(
                    f"the ranks along {name} hold parts of one model, but were given different "
                    'batches: choose the data by mesh.get_local_rank("dp"), and not by the rank'
                )


def _split_of(model: Any, caller: str) -> tuple[nn.Module, _Split]:
    model = getattr(model, _torch.module.in_compiled, model)  # What torch.compile has wrapped.
    split = getattr(model, "_viceroy_split", None)
    if not isinstance(split, _Split):
        raise TypeError(f"{caller} takes a model that parallelize has returned")
    return model, split


def forward_backward(
    model: nn.Module,
    loss: Callable[..., torch.Tensor],
    *batch: Any,
    microbatches: int | None = None,
) -> torch.Tensor:
    """Does `loss(*batch).backward()` on any mesh. Every rank gets the loss, and its part of the
    gradients, that one process would from the batches of all ranks along `dp` together.

    `loss` calls the model once. It is given each microbatch in turn: every tensor in `batch` is cut
    along its first dimension. With `pp` there are by default up to four for each stage, and
    otherwise one. Under `torch.no_grad()` only the loss is computed.
    """
    model, split = _split_of(model, "forward_backward")
    if not callable(loss):
        raise TypeError("forward_backward takes the model, a function that gives its loss, a batch")
    batch = tuple(dict(each) if isinstance(each, Mapping) else each for each in batch)
    batch = pytree.map_only(torch.Tensor, lambda each: each.to(split.device), batch)
    stages = split.dimensions["pp"].size() if split.stage else 0
    pieces = _cut(batch, microbatches, _structure.MICROBATCHES_FOR_EACH_STAGE * stages)

    if split.stage:
        _begin_pass(split, batch)
    if split.exact and (len(pieces) > 1 or "dp" in split.dimensions):
        total = _run_weighted(model, split, loss, pieces)
    else:
        total = _run(model, split, lambda piece: _checked(loss(*piece)), pieces)
    for name in ("pp", "dp"):
        if mesh := split.dimensions.get(name):
            dist.all_reduce(total, group=mesh.get_group())
    return total / split.dimensions["dp"].size() if "dp" in split.dimensions else total


def _checked(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise TypeError("the loss function must return a tensor of one number, such as a mean")
    return loss


def _run(
    model: nn.Module, split: _Split, loss_of: Callable[[Any], torch.Tensor], pieces: list[Any]
) -> torch.Tensor:
    """The mean of the microbatches' losses, or 0 on a stage other than the last."""

    def share(piece: Any) -> torch.Tensor:
        return loss_of(piece).reshape(()) / len(pieces)

    if split.stage:
        return split.stage.run([functools.partial(share, piece) for piece in pieces])
    total = torch.zeros((), device=split.device)
    for piece in pieces:
        total += (value := share(piece)).detach()
        if torch.is_grad_enabled():
            value.backward()
    if isinstance(model, FSDPModule):
        model.reshard()
    return total


def _run_weighted(
    model: nn.Module, split: _Split, loss: Callable[..., torch.Tensor], pieces: list[Any]
) -> torch.Tensor:
    """Like `_run`, where each mean in the loss weighs as much as the items that it is over."""
    sums = split.sums.setdefault(getattr(loss, "__qualname__", ""), {})
    weighting = Weighting(len(pieces), split.dimensions.get("dp"), split.device, sums)
    guessing, gradients = len(pieces) > 1 or bool(split.stage), NewGradients()
    stages = split.dimensions.get("pp")
    has_loss = not stages or stages.get_local_rank() == stages.size() - 1

    def from_last_stage(*numbers: float) -> Any:
        tensor = torch.tensor(numbers, dtype=torch.float64, device=split.device) * has_loss
        if stages:
            dist.all_reduce(tensor, group=stages.get_group())
        return tensor.tolist()

    def count() -> None:
        if has_loss and not (split.stage and len(pieces) == 1):
            weighting.count()
        index = weighting.fullest_piece() if weighting.has_doubts else -1
        is_lost, index = from_last_stage(weighting.has_lost_weights, index)
        if is_lost:
            raise ValueError(_NO_WEIGHTS)
        if index >= 0:
            for found in _try_doubled(model, split, loss, pieces[int(index)], guessing):
                weighting.settle(int(index), *found)

    def loss_of(piece: Any) -> torch.Tensor:
        value, means = _watch(loss, piece)
        weighting.add(value, means)
        if not guessing:  # The ranks tell each other their counts before the only backward pass.
            count()
        elif len(pieces) == 1:
            weighting.count()
        value = weighting.weigh(value, means)
        if guessing:
            gradients.include_those_of(value)
        return value

    if not guessing:
        return _run(model, split, loss_of, pieces)
    if torch.is_grad_enabled():
        gradients.include(model.parameters())
    if isinstance(model, FSDPModule):  # Or it would keep gradients where they are not corrected.
        model.set_requires_gradient_sync(True)
    states = [(each, each.get_rng_state()) for each in _generators(split.device)]
    factor = 1.0
    try:
        total = _run(model, split, loss_of, pieces)
        try:
            count()
        except Exception:
            gradients.discard()
            raise
        (correction,) = from_last_stage(weighting.correction())
        if not math.isnan(correction):
            return total * (factor := correction)
        gradients.discard()
        for generator, state in states:
            generator.set_rng_state(state)
        return _run(model, split, loss_of, pieces)
    finally:
        gradients.accumulate(factor)


def _samples_in(piece: Any) -> int | None:
    return next((len(each) for each in _probe.tensors_in(piece) if each.dim()), None)


def _watch(loss: Callable[..., torch.Tensor], piece: Any) -> tuple[torch.Tensor, Means]:
    value = _checked((calls := Calls()).watch(loss, piece))
    return value, Means(calls, value, _samples_in(piece))


def _try_doubled(
    model: nn.Module, split: _Split, loss: Callable[..., torch.Tensor], piece: Any, is_over: bool
) -> list[tuple[torch.Tensor, Means]]:
    """The loss for each sample of `piece` twice, if this rank computes it. Buffers and random
    states are left as they were. `is_over` says that no backward pass is still to come."""
    found, shape = [], (_samples_in(piece),)

    def loss_of(doubled: Any) -> torch.Tensor:
        found.append(_watch(loss, doubled))
        return found[-1][0]

    doubled = pytree.map_only(
        torch.Tensor, lambda each: torch.cat([each] * 2) if each.shape[:1] == shape else each, piece
    )
    buffers = [(each, _torch.module.buffers_of(each)) for each in model.modules()]
    devices = [split.device] if split.device.type == "cuda" else []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices):
            for module, own in buffers:
                copies = pytree.map_only(torch.Tensor, torch.clone, own)
                setattr(module, _torch.module.buffers, copies)
            if is_over:
                _run(model, split, loss_of, [doubled])
            else:
                loss_of(doubled)
    except Exception as error:
        error.add_note(_WHY_DOUBLED)
        raise
    finally:
        for module, own in buffers:
            setattr(module, _torch.module.buffers, own)
    return found


def _cut(batch: tuple[Any, ...], count: int | None, most: int) -> list[tuple[Any, ...]]:
    if count == 1 or (count is None and not most):
        return [batch]
    lengths = sorted({len(each) for each in _probe.tensors_in(batch) if each.dim()})
    if len(lengths) != 1 or not lengths[0]:
        raise ValueError(
            "microbatches are cut along the first dimension of the batch's tensors, whose lengths "
            f"are {lengths}: pass those with a row for each sample, and let the loss function "
            "take any others from outside"
        )
    (length,) = lengths
    if count is None:
        count = max(each for each in range(1, most + 1) if length % each == 0)
    if not isinstance(count, int) or count < 1 or length % count:
        raise ValueError(f"microbatches must be a divisor of the {length} samples, not {count!r}")

    def piece(index: int, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.chunk(count)[index] if tensor.dim() else tensor

    return [
        pytree.map_only(torch.Tensor, functools.partial(piece, index), batch)
        for index in range(count)
    ]


def clip_grad_norm_(model: nn.Module, max_norm: float) -> torch.Tensor:
    """Like torch's, by the 2-norm of the whole model's gradient, also where `pp` has divided it."""
    model, split = _split_of(model, "clip_grad_norm_")
    shared = split.stage.shared if split.stage else {}
    gradients = {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None
    }
    squares = torch.zeros((), device=split.device)
    for name, gradient in gradients.items():
        copies = len(shared.get(name, [0]))
        for axis, placement in enumerate(getattr(gradient, "placements", ())):
            copies *= gradient.device_mesh.size(axis) if placement.is_replicate() else 1
        squares += torch.linalg.vector_norm(local(gradient).float()).square() / copies
    for mesh in split.dimensions.values():
        dist.all_reduce(squares, group=mesh.get_group())
    norm = squares.sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for gradient in gradients.values():
        local(gradient).mul_(factor)
    return norm
