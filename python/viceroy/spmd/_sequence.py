"""Splits the sequence under `tp`: of what all ranks hold alike, each stores only its own tokens.

The backward pass needs three such things: what a norm computes, which includes the residual stream
that it is given; dropout's masks; and the input of the columns. A norm's gradients come from a run
on a rank's tokens, in the layout of torch's `SequenceParallel`. The other two are gathered again.

Every module still takes and gives whole, plain tensors. So the code between modules may mix
positions in any way, and a hook or a debugger may read a tensor on one rank alone. All the added
collectives are in the backward pass, so one rank alone may also call any of these layers.
"""

import copy
import functools
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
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
_MOST_INPUTS = 8  # That a group's columns remember, if its row is never called.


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


@functools.cache
def _code_of_compiled_calls() -> CodeType:
    code: CodeType = torch.compile(lambda: None, backend="eager").__code__
    return code


def _is_under_compile() -> bool:
    frame: FrameType | None = sys._getframe()
    code = _code_of_compiled_calls()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


class Splitter:
    """Decides whether a layer's call is split, and gives every rank the same answer.

    A compiler chooses for itself what to store, so nothing under `torch.compile` is split. That
    includes what runs uncompiled there, as it does on a rank that has a breakpoint or has reached
    the limit of recompilations: its peers may be running the compiled code."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self._was_under_compile = False

    def takes(self, tensor: Any) -> bool:
        if torch.compiler.is_compiling():
            return False
        is_under_compile = _is_under_compile()
        if _torch.autograd.backward_id() == -1:  # Otherwise a checkpoint is repeating the call.
            self._was_under_compile = is_under_compile
        if is_under_compile or self._was_under_compile or not torch.is_grad_enabled():
            return False
        if type(tensor) is not torch.Tensor or tensor.is_nested or tensor.dim() < 2:
            return False
        count, ranks = int(tensor.shape[:-1].numel()), self.mesh.size()
        return bool(-(-count // ranks) * (ranks - 1) < count)  # Each rank must get a token.


def _own_tokens(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """A copy, as rows. Batch and length count as one dimension, so either may come first."""
    rows = tensor.flatten(0, -2).contiguous()
    if torch.is_grad_enabled() and rows.requires_grad:
        return move(rows, mesh, Replicate(), Shard(0))
    return rows.chunk(mesh.size())[mesh.get_local_rank()].clone()  # The same, in less time.


def _all_tokens(rows: torch.Tensor, mesh: DeviceMesh, shape: torch.Size) -> torch.Tensor:
    width = rows.shape[-1]
    whole = {"shape": torch.Size([shape[:-1].numel(), width]), "stride": (width, 1)}
    split = DTensor.from_local(rows.contiguous(), mesh, [Shard(0)], run_check=False, **whole)
    return split.full_tensor().view(*shape[:-1], width)


def norm(
    module: nn.Module, tried: torch.Size, split: Splitter, forward: Any, /, *args: Any, **more: Any
) -> Any:
    given = args[0] if len(args) == 1 and not more else None
    if given is None or not split.takes(given) or not given.requires_grad:
        return forward(*args, **more)
    if (given.dim(), given.shape[-1]) != (len(tried), tried[-1]):
        return forward(given)
    mesh = split.mesh
    names = [name for name, each in _torch.module.parameters_of(module).items() if each is not None]
    with with_attributes(module, {name: fan_out(getattr(module, name), mesh) for name in names}):
        own = forward(_as_batch(_own_tokens(given, mesh), given.dim()))
    return _WholeNorm.apply(own.flatten(0, -2), functools.partial(forward, given), mesh)


class _WholeNorm(torch.autograd.Function):  # type: ignore[misc]
    """Computes all tokens' results, storing nothing, where gathering them would need the peers."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, compute: Any, mesh: DeviceMesh) -> Any:
        ctx.mesh = mesh
        return compute().detach()  # A view could not be changed.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _own_tokens(gradient, ctx.mesh), None, None


def dropout(module: nn.Module, split: Splitter, forward: Any, /, input: Any) -> Any:
    drops = module.training and 0 < module.p < 1 and not module.inplace
    if drops and split.takes(input) and input.requires_grad:
        return _Dropout.apply(input, module.p, split.mesh)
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


class Columns(Splitter):
    """The linear layers of a group. Those that get the same input store it once, and sum its
    gradient over the ranks once. A further call, on one rank, does not change which do."""

    def __init__(self, mesh: DeviceMesh, remembers: bool = True) -> None:
        super().__init__(mesh)
        self._inputs: deque[tuple[Any, ...]] = deque(maxlen=_MOST_INPUTS if remembers else 0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inputs": deque(maxlen=self._inputs.maxlen)}

    def forget(self) -> None:
        if not torch.compiler.is_compiling():
            self._inputs.clear()

    def linear(self, input: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        version = _torch.tensor.version(input)
        same = (each[2:] for each in self._inputs if each[0] is input and each[1] == version)
        if not (shared := next(same, ())):
            rows = _own_tokens(input.detach(), self.mesh)
            shared = fan_out(input, self.mesh), rows, _Gathered(self.mesh)
            self._inputs.append((input, version, *shared))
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
