"""Carries out a plan for `tp`.

Every parameter becomes a DTensor with its true shape and order, so optimizers, clipping, FSDP and
checkpoints see one kind of thing. While a module runs, its code sees plain local tensors in their
place: torch's own styles would have the user's code mix the two kinds.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import functional

from viceroy import _torch
from viceroy.spmd import _probe, _sequence
from viceroy.spmd._layouts import fan_out, move, summed
from viceroy.spmd._shares import Share, as_plain, as_share, rates_in, with_rank_generator
from viceroy.spmd._structure import Stack, slots_in
from viceroy.spmd._tensor_plan import BlockPlan, Group, output_axis, share_of


@dataclass(frozen=True)
class _Layout:
    axis: int | None = None
    parts: int = 1
    added_once: bool = False  # The bias of a layer whose outputs are summed over the ranks.

    def local(self, parameter: DTensor) -> torch.Tensor:
        mesh = parameter.device_mesh
        if self.axis is not None and self.parts > 1:
            # A rank holds a run of the rows, and computes with some of each projection's.
            whole = parameter.full_tensor(grad_placements=[Partial()])
            return share_of(whole, self.axis, self.parts, mesh.get_local_rank(), mesh.size())
        local = parameter.to_local()
        # Zero, which still takes the gradient that all copies must have.
        return local - local.detach() if self.added_once and mesh.get_local_rank() else local


type _Slot = tuple[nn.Module, str, _Layout]


def apply(
    model: nn.Module,
    blocks: Stack,
    plans: dict[str, BlockPlan],
    outer: dict[str, int],
    sequence: _sequence.Plan | None,
    mesh: DeviceMesh,
) -> None:
    layouts: dict[nn.Parameter, _Layout] = {}
    apart = set(blocks.values())
    by_tokens = sequence is not None
    if sequence:
        for module, shape in sequence.norms.items():
            _wrap_forward(module, _sequence.norm, module, shape, _sequence.Splitter(mesh))
        for module in sequence.dropouts:
            _wrap_forward(module, _sequence.dropout, module, _sequence.Splitter(mesh))
    for name, axis in outer.items():  # Those of other stages have no weight.
        if "weight" in _torch.module.parameters_of(module := model.get_submodule(name)):
            layouts |= _split_outer(module, axis, mesh, by_tokens)
            apart.add(module)
    for name, block in blocks.items():
        for group in plans[name].groups:
            layouts |= _split_group(block, group, mesh, by_tokens)
        for attention in plans[name].attentions:
            layouts |= _split_attention(block.get_submodule(attention), mesh, by_tokens)

    distributed: dict[nn.Parameter, nn.Parameter] = {}
    slots: dict[nn.Module, list[_Slot]] = {}
    for owner, name, parameter in slots_in(model):
        layout = layouts.get(parameter, _Layout())
        if parameter not in distributed:
            placement = Replicate() if layout.axis is None else Shard(layout.axis)
            tensor = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
            distributed[parameter] = nn.Parameter(tensor, parameter.requires_grad)
        _torch.module.parameters_of(owner)[name] = distributed[parameter]
        slots.setdefault(owner, []).append((owner, name, layout))

    # Code may read the weights of a layer below it, but not those of a block: FSDP gathers these
    # only while the block runs. And activation checkpointing may run any layer again by itself.
    def visible_in(module: nn.Module) -> list[_Slot]:
        inner = [each for each in module.children() if each not in apart]
        return slots.get(module, []) + [slot for each in inner for slot in visible_in(each)]

    for module in model.modules():
        if visible := visible_in(module):
            _wrap_forward(module, _with_local_parameters, visible)


def mark_shares(blocks: Stack, plans: dict[str, BlockPlan]) -> None:
    """After `apply`. What lies between the columns and their row gets its own dropout masks."""
    for name, block in blocks.items():
        for group in (each for each in plans[name].groups if each.local):
            owner = block.get_submodule(group.owner)
            off = [each for each in rates_in(owner) if not getattr(*each)]
            for column in map(block.get_submodule, group.columns):
                _wrap_forward(column, _giving_a_share, [*owner.modules()], group.draws, off)
            _wrap_forward(block.get_submodule(group.row), _taking_a_share)
        for attention in plans[name].attentions:
            vars(block.get_submodule(attention))["_viceroy_draws_apart"] = True


def _giving_a_share(
    modules: list[nn.Module], draws: bool, off: list[Any], forward: Any, /, input: Any
) -> Any:
    """A share costs time and cannot be compiled, so it is marked only if dropout may follow: as the
    plan found, or because a rate that was `off` then has been raised."""
    may_draw = draws or any(getattr(module, name) for module, name in off)
    output = forward(input)
    return as_share(output) if may_draw and any(each.training for each in modules) else output


def _taking_a_share(forward: Any, /, input: Any) -> Any:
    return forward(as_plain(input) if isinstance(input, Share) else input)


def _wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *settings: Any) -> None:
    """It keeps the signature, which libraries read."""
    wrapped = functools.partial(wrapper, *settings, module.forward)
    module.forward = functools.update_wrapper(wrapped, module.forward, updated=())


def _with_local_parameters(slots: list[_Slot], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An attribute of the instance hides the parameter of that name."""
    hidden = []
    try:
        for owner, name, layout in slots:
            if name not in owner.__dict__:
                owner.__dict__[name] = layout.local(_torch.module.parameters_of(owner)[name])
                hidden.append((owner, name))
        return forward(*args, **kwargs)
    finally:
        for owner, name in hidden:
            del owner.__dict__[name]


def _split_outer(
    module: nn.Module, axis: int, mesh: DeviceMesh, by_tokens: bool
) -> dict[nn.Parameter, _Layout]:
    """It still takes and gives whole tensors."""
    if isinstance(module, nn.Embedding):
        _wrap_forward(module, _gathered, mesh)
        return {module.weight: _Layout(1)}
    if axis:
        _wrap_forward(module, _row, None, mesh, Group((), "", ""))
    else:
        _split_columns([module], Group((), "", ""), mesh, by_tokens)
    bias = _Layout(added_once=True) if axis else _Layout(0)
    return {module.weight: _Layout(axis), module.bias: bias}


def _gathered(mesh: DeviceMesh, forward: Any, /, input: Any) -> Any:
    return move(forward(input), mesh, Shard(-1), Replicate()).clone()


def _split_group(
    block: nn.Module, group: Group, mesh: DeviceMesh, by_tokens: bool
) -> dict[nn.Parameter, _Layout]:
    layouts = {}
    for column in map(block.get_submodule, group.columns):
        layouts[column.weight] = _Layout(output_axis(column), group.parts)
        layouts[column.bias] = _Layout(0, group.parts)
    columns = _split_columns([*map(block.get_submodule, group.columns)], group, mesh, by_tokens)
    row = block.get_submodule(group.row)
    layouts[row.weight] = _Layout(0 if output_axis(row) else 1)
    layouts[row.bias] = _Layout(added_once=True)
    _wrap_forward(row, _row, columns, mesh, group)
    for column in map(block.get_submodule, group.columns):
        if hasattr(column, "nf"):  # Transformers' Conv1D shapes its output by this.
            column.nf //= mesh.size()
    owner = block.get_submodule(group.owner)
    vars(owner).update(group.attributes)
    if group.narrow:
        _wrap_forward(owner, _narrowed, mesh.size())
    return layouts


def _narrowed(size: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The module gets a tensor of a share's width, and its columns the whole one behind that."""
    whole = _probe.hidden_in(args, kwargs)
    narrow = share_of(whole, -1, 1, 0, size)
    narrow._viceroy_whole = whole
    args, kwargs = _probe.replace((args, kwargs), whole, narrow)
    return forward(*args, **kwargs)


def _split_columns(
    layers: list[nn.Module], group: Group, mesh: DeviceMesh, by_tokens: bool
) -> _sequence.Columns | None:
    columns = _sequence.Columns(mesh, remembers=len(layers) > 1) if by_tokens else None
    for layer in layers:
        _wrap_forward(layer, _column, layer, output_axis(layer), columns, mesh, group)
    return columns


def _column(
    layer: nn.Module,
    axis: int,
    columns: _sequence.Columns | None,
    mesh: DeviceMesh,
    group: Group,
    forward: Any,
    /,
    input: Any,
) -> Any:
    whole = input._viceroy_whole if group.narrow else input
    if columns and columns.takes(whole):
        output = columns.linear(whole, layer.weight.T if axis else layer.weight, layer.bias)
    else:
        output = forward(fan_out(whole, mesh))
    return output if group.local else move(output, mesh, Shard(-1), Replicate()).clone()


def _row(
    columns: _sequence.Columns | None, mesh: DeviceMesh, group: Group, forward: Any, /, input: Any
) -> Any:
    if columns:
        columns.forget()
    share = input if group.local else move(input, mesh, Replicate(), Shard(-1))
    return summed(forward(share), mesh).clone()  # The caller may change it in place.


def _split_attention(
    module: nn.Module, mesh: DeviceMesh, by_tokens: bool
) -> dict[nn.Parameter, _Layout]:
    split = _sequence.Splitter(mesh) if by_tokens else None
    module.forward = functools.partial(_attend, module, mesh, split)
    # torch's layers then leave their fused path, which would read the weights for itself.
    module.register_forward_pre_hook(_nothing)
    return {
        module.in_proj_weight: _Layout(0, 3),
        module.in_proj_bias: _Layout(0, 3),
        module.out_proj.weight: _Layout(1),
        module.out_proj.bias: _Layout(added_once=True),
    }


def _nothing(*_: Any) -> None: ...


def _attend(
    module: nn.Module,
    mesh: DeviceMesh,
    split: _sequence.Splitter | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    key_padding_mask: torch.Tensor | None = None,
    need_weights: bool = True,
    attn_mask: torch.Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`MultiheadAttention.forward` on a rank's heads. torch's insists on square projections."""
    batched = query.dim() == 3

    def batch_first(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[None] if not batched else tensor.transpose(0, 0 if module.batch_first else 1)

    linear = functional.linear
    if split and all(map(split.takes, (query, key, value))):
        inputs = {each: batch_first(each) for each in (query, key, value)}
        linear = _sequence.Columns(mesh).linear
    else:
        inputs = {each: batch_first(fan_out(each, mesh)) for each in (query, key, value)}
    biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    q, k, v = (
        linear(inputs[each], *weights).unflatten(-1, (-1, module.head_dim)).transpose(1, 2)
        for each, *weights in zip(
            (query, key, value), module.in_proj_weight.chunk(3), biases, strict=True
        )
    )
    masks = []
    if attn_mask is not None and attn_mask.dim() == 3:
        by_head = attn_mask.unflatten(0, (-1, module.num_heads))
        masks.append(move(by_head, mesh, Replicate(), Shard(1)))
    elif attn_mask is not None:
        masks.append(fan_out(attn_mask, mesh))
    if key_padding_mask is not None:
        masks.append(fan_out(key_padding_mask, mesh).view(len(q), 1, 1, -1))
    mask = sum(_additive(each, q.dtype) for each in masks) if masks else None

    dropout, weights = module.dropout * module.training, None
    apart = dropout and "_viceroy_draws_apart" in vars(module)
    draw = functools.partial(with_rank_generator, Share) if apart else operator.call
    if need_weights:
        scores = q @ k.mT / module.head_dim**0.5 + (0 if mask is None else mask)
        weights = draw(functional.dropout, scores.softmax(-1), dropout)
        mixed = weights @ v
        if average_attn_weights:
            weights = summed(weights.sum(1), mesh) / module.num_heads
        else:
            weights = move(weights, mesh, Shard(1), Replicate())
        weights = weights if batched else weights[0]
    else:
        causal = is_causal and key_padding_mask is None
        mixed = draw(
            functional.scaled_dot_product_attention,
            q,
            k,
            v,
            None if causal else mask,
            dropout,
            causal,
        )
    output = summed(module.out_proj(mixed.transpose(1, 2).flatten(2)), mesh).clone()
    return batch_first(output) if batched else output[0], weights


def _additive(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
