"""Splits the sequence under `tp`: of what all ranks hold alike, each stores only its own tokens.

The backward pass needs three such things: what a norm computes, which includes the residual stream
that it is given; dropout's masks; and the input of the columns. A norm runs on a rank's tokens, in
the layout of torch's `SequenceParallel`. The other two are gathered again in the backward pass.

Every module still takes and gives whole, plain tensors. So the code between modules may mix
positions in any way, and a hook or a debugger may read a tensor on one rank alone.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn import functional

from viceroy import _torch
from viceroy.spmd import _probe
from viceroy.spmd._layouts import fan_out, move
from viceroy.spmd._structure import Stack
from viceroy.spmd._tensor_plan import BlockPlan, with_attributes

_TRIAL_SIDES = (3, 67)  # Of a trial's batch and its length, in either order.


@dataclass(frozen=True)
class Plan:
    #: Each with the shape of its input in the trial.
    norms: dict[nn.Module, torch.Size]
    dropouts: list[nn.Module]
    #: The names of the norms that must see all tokens.
    whole: list[str]


def plan(model: nn.Module, blocks: Stack, plans: dict[str, BlockPlan], probe: _probe.Probe) -> Plan:
    names = {module: name for name, module in model.named_modules()}
    calls = probe.watch(names).calls
    #: Whether each layer gives a share of the width, by its node.
    gives_share = {
        calls[blocks[name].get_submodule(layer)].node: group.local and layer != group.row
        for name, each in plans.items()
        for group in each.groups
        for layer in (*group.columns, group.row)
    }
    found = Plan({}, [], [])
    for module, call in calls.items():
        if call.source is None or call.input.dim() < 2 or "forward" in vars(module):
            continue
        is_dropout = type(module).forward is nn.Dropout.forward
        if not (is_dropout or _is_like_a_norm(module)):
            continue
        if any(map(gives_share.get, _probe.upstream([call.source], gives_share)[0])):
            continue
        if is_dropout:
            found.dropouts.append(module)
        elif treats_tokens_alone(module, call.input):
            found.norms[module] = call.input.shape
        else:
            found.whole.append(names[module])
    return found


def _is_like_a_norm(module: nn.Module) -> bool:
    dimensions = {each.dim() for each in module.parameters()}
    is_named = "norm" in type(module).__name__.lower()
    return not list(module.children()) and (dimensions == {1} or (is_named and not dimensions))


def treats_tokens_alone(module: nn.Module, like: torch.Tensor) -> bool:
    """Whether results and gradients are the same for a few tokens at a time, and it keeps no state.
    The trial has noise for weights, since a gate that starts at 0 would hide what it gates."""
    if list(module.buffers()):
        return False
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        return values.to(like.device).requires_grad_()

    weights = {name: noise(*each.shape) for name, each in module.named_parameters()}

    def outcomes(shape: tuple[int, ...], training: bool) -> Iterator[list[torch.Tensor]]:
        twin, given, gradient = copy.copy(module), noise(*shape), noise(*shape)
        vars(twin).update(weights, training=training)
        before, rows = dict(vars(twin)), given.flatten(0, -2)
        pieces = [_as_batch(each, given.dim()) for each in rows.split([1, len(rows) - 2, 1])]
        in_pieces = torch.cat([twin.forward(each.clone()) for each in pieces], -2).view(shape)
        for result in (twin.forward(whole := given.clone()), in_pieces):
            yield [result, *torch.autograd.grad(result, [given, *weights.values()], gradient)]
        if not whole.equal(given) or any(before.get(k) is not v for k, v in vars(twin).items()):
            raise ValueError("it changes its input or itself")

    devices = [like.device] if like.is_cuda else []
    try:
        with torch.random.fork_rng(devices), torch.enable_grad():
            for sides, training in ((_TRIAL_SIDES, True), (_TRIAL_SIDES[::-1], False)):
                shape = (*(2,) * like.dim(), *sides, like.shape[-1])[-like.dim() :]
                for one, other in zip(*outcomes(shape, training), strict=True):
                    if not (one - other).norm() <= 1e-5 * one.norm():
                        return False
    except Exception:  # Also if it needs the true shape, or more arguments.
        return False
    return True


def _as_batch(rows: torch.Tensor, dimensions: int) -> torch.Tensor:
    return rows[(None,) * (dimensions - 2)]


def _is_worth_splitting(tensor: Any, mesh: DeviceMesh) -> bool:
    """Whether anything is stored, and each rank would get a token. A compiler chooses for itself
    what to store."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    if type(tensor) is not torch.Tensor or tensor.is_nested or tensor.dim() < 2:
        return False
    count = int(tensor.shape[:-1].numel())
    return bool(-(-count // mesh.size()) * (mesh.size() - 1) < count)


def _own_tokens(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """A copy, as rows. Batch and length count as one dimension, so either may come first."""
    return move(tensor.flatten(0, -2).contiguous(), mesh, Replicate(), Shard(0))


def _all_tokens(rows: torch.Tensor, mesh: DeviceMesh, shape: torch.Size) -> torch.Tensor:
    width = rows.shape[-1]
    whole = {"shape": torch.Size([shape[:-1].numel(), width]), "stride": (width, 1)}
    split = DTensor.from_local(rows.contiguous(), mesh, [Shard(0)], run_check=False, **whole)
    return split.full_tensor().view(*shape[:-1], width)


def norm(
    module: nn.Module, tried: torch.Size, mesh: DeviceMesh, forward: Any, /, *args: Any, **more: Any
) -> Any:
    given = args[0] if len(args) == 1 and not more else None
    if given is None or not _is_worth_splitting(given, mesh) or not given.requires_grad:
        return forward(*args, **more)
    if (given.dim(), given.shape[-1]) != (len(tried), tried[-1]):
        return forward(given)
    names = [name for name, each in _torch.module.parameters_of(module).items() if each is not None]
    with with_attributes(module, {name: fan_out(getattr(module, name), mesh) for name in names}):
        result = forward(_as_batch(_own_tokens(given, mesh), given.dim()))
    return _all_tokens(result.flatten(0, -2), mesh, given.shape).clone()


def dropout(module: nn.Module, mesh: DeviceMesh, forward: Any, /, input: Any) -> Any:
    drops = module.training and 0 < module.p < 1 and not module.inplace
    if drops and _is_worth_splitting(input, mesh) and input.requires_grad:
        return _Dropout.apply(input, module.p, mesh)
    return forward(input)


class _Dropout(torch.autograd.Function):  # type: ignore[misc]
    """It draws the mask that one process would."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, rate: float, mesh: DeviceMesh) -> torch.Tensor:
        kept = functional.dropout(torch.ones_like(input), rate) != 0
        ctx.save_for_backward(_own_tokens(kept.to(torch.uint8), mesh))
        ctx.scale, ctx.mesh = 1 / (1 - rate), mesh
        return input * kept * ctx.scale

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        kept = _all_tokens(ctx.saved_tensors[0], ctx.mesh, gradient.shape)
        return gradient * kept * ctx.scale, None, None


@dataclass
class _Gathered:
    """An input in the backward pass, kept until its last column has used it."""

    mesh: DeviceMesh
    users: int = 0
    whole: torch.Tensor | None = None

    def take(self, rows: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        whole = _all_tokens(rows, self.mesh, shape) if self.whole is None else self.whole
        self.users -= 1
        self.whole = whole if self.users > 0 else None
        return whole


class Columns:
    """The linear layers of a group. Those that get the same input store it once, and sum its
    gradient over the ranks once."""

    def __init__(self, mesh: DeviceMesh, count: int) -> None:
        self._mesh, self._count = mesh, count
        self._calls = 0
        self._last: tuple[Any, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_calls": 0, "_last": ()}

    def takes(self, input: torch.Tensor) -> bool:
        return _is_worth_splitting(input, self._mesh)

    def linear(self, input: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        version = _torch.tensor.version(input)
        if not self._last or self._last[0] is not input or self._last[1] != version:
            rows = _own_tokens(input.detach(), self._mesh)
            self._last = input, version, fan_out(input, self._mesh), rows, _Gathered(self._mesh)
        shared = self._last[2:]
        self._calls = (self._calls + 1) % self._count
        if not self._calls:
            self._last = ()
        if not weight.requires_grad:  # Then torch stores no input.
            return functional.linear(shared[0], weight, bias)
        return _Linear.apply(weight, bias, *shared)


class _Linear(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, weight: Any, bias: Any, input: Any, rows: Any, gathered: Any) -> Any:
        ctx.save_for_backward(weight, rows)
        ctx.gathered = gathered
        gathered.users += 1
        return functional.linear(input, weight, bias).detach()  # A view could not be changed.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        """Under autocast the gradient has the dtype in which the product was made."""
        weight, rows = ctx.saved_tensors
        input = ctx.gathered.take(rows.to(gradient.dtype), gradient.shape)
        flat = gradient.flatten(0, -2)
        of_weight = flat.T @ input.flatten(0, -2)
        if of_weight.requires_grad:
            of_weight.register_hook(_refuse_second_derivative)
        of_bias = flat.sum(0) if ctx.needs_input_grad[1] else None
        of_input = gradient @ weight.to(gradient.dtype) if ctx.needs_input_grad[2] else None
        return of_weight, of_bias, of_input, None, None


def _refuse_second_derivative(gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise RuntimeError(
            "the gradient of a weight's gradient needs activations that tp has split: pass "
            "split_sequence=False to parallelize"
        )
