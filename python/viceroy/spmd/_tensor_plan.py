"""Chooses how a block's linear layers are split between the ranks of `tp`.

Layers come in groups: some that are split by their outputs (columns), which feed one that is split
by its inputs (a row). What lies between them, such as attention, is the user's code. It runs on a
rank's share alone if a trial shows that it then computes exactly that share. Otherwise each rank
gathers the columns' outputs and runs all of it, which is right for any code.
"""

import contextlib
import copy
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from viceroy import _torch
from viceroy.spmd import _probe
from viceroy.spmd._probe import Probe, Run
from viceroy.spmd._shares import Share, rates_in
from viceroy.spmd._structure import Stack, slots_in, tied_in

# Attributes in which attention modules keep their number of heads, and the width of all together.
_COUNT = re.compile(r"(?!.*(dim|size|d_head)).*head.*|nh")
_WIDTH = re.compile(r"(?!head_|d_head).*(embd|embed|dim|size|width|model|channels).*")
_MOST_FUSED = 3  # Queries, keys and values.


@dataclass(frozen=True)
class Group:
    """Modules are given by their names in the block."""

    columns: tuple[str, ...]
    row: str
    #: The innermost module that holds them all.
    owner: str
    #: Whether what lies between the layers runs on one rank's share.
    local: bool = False
    #: How many projections lie side by side in each column, of which a rank takes a share each.
    parts: int = 1
    #: The owner's attributes that must describe the share.
    attributes: dict[str, int] = field(default_factory=dict)
    #: Whether the owner takes its width from its input, so that it must be shown a narrower one.
    narrow: bool = False
    #: Whether, in training, random numbers are drawn for the share.
    draws: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class BlockPlan:
    groups: tuple[Group, ...]
    attentions: tuple[str, ...]  # torch's MultiheadAttention modules.

    def describe(self) -> Iterator[str]:
        for name in self.attentions:
            yield f"{name or 'attention'} by heads"
        for group in self.groups:
            text = f"{', '.join(group.columns)} by columns, {group.row} by rows"
            yield text if group.local else f"{text}; every rank computes all that lies between"


def output_axis(module: nn.Module) -> int | None:
    """Of a linear layer's weight. None for any other module."""
    if _torch.module.parameters_of(module).get("weight") is None or "forward" in vars(module):
        return None
    if type(module).forward is nn.Linear.forward:
        return 0
    return 1 if type(module).forward.__qualname__ == "Conv1D.forward" else None  # Transformers'.


def _features(module: nn.Module) -> tuple[int, int]:
    """In and out."""
    rows, columns = module.weight.shape
    return (rows, columns) if output_axis(module) else (columns, rows)


def share_of(tensor: torch.Tensor, axis: int, parts: int, rank: int, size: int) -> torch.Tensor:
    axis %= tensor.dim()
    pieces = tensor.unflatten(axis, (parts, size, -1))
    return pieces.select(axis + 1, rank).flatten(axis, axis + 1)


def plan(
    model: nn.Module, blocks: Stack, probe: Probe, size: int, own_masks: bool
) -> dict[str, BlockPlan]:
    tied = tied_in(model)
    layers = {
        name: {
            inner: module
            for inner, module in block.named_modules()
            if output_axis(module) is not None and tied.isdisjoint(module.parameters())
        }
        for name, block in blocks.items()
    }
    run = probe.watch(module for block in blocks.values() for module in block.modules())
    tried: dict[Any, Group] = {}
    plans = {}
    for name, block in blocks.items():
        groups = []
        for group, pure in _groups(block, layers[name], run, size):
            key = _likeness(block, group, pure)
            if key not in tried:
                tried[key] = (
                    _most_local(block, group, run, probe, size, own_masks) if pure else group
                )
            groups.append(tried[key])
        attentions = [
            inner
            for inner, module in block.named_modules()
            if _splits_by_heads(module, size) and tied.isdisjoint(module.parameters())
        ]
        plans[name] = BlockPlan(tuple(groups), tuple(attentions))
    return plans


def plan_outer(model: nn.Module, blocks: Stack, probe: Probe, size: int) -> dict[str, int]:
    """The embeddings and output layers that can be split, each with its weight's axis.

    An output layer is the one that comes last. It is split by its outputs if that is even, and
    otherwise, like an embedding and whatever is tied to one, by the model's width."""
    inside = set(nn.ModuleList(blocks.values()).modules())
    outer = {module: name for name, module in model.named_modules() if module not in inside}
    linear = [each for each in probe.watch(outer).calls if output_axis(each) == 0][-1:]
    layers = [each for each in outer if _is_embedding(each)] + linear
    chosen: dict[nn.Module, int] = {}
    for weight in dict.fromkeys(each.weight for each in layers):
        holders = [owner for owner, _, parameter in slots_in(model) if parameter is weight]
        axis = int(holders != linear or weight.shape[0] % size != 0)
        if set(holders) <= set(layers) and weight.shape[axis] % size == 0:
            chosen |= dict.fromkeys(holders, axis)

    # The model's own code may read such a weight, as in `self.positions.weight[:length]`.
    with contextlib.ExitStack() as stack:
        for module in chosen:
            forward = functools.partial(_without_weight, module)
            stack.enter_context(with_attributes(module, {"forward": forward}))
        results = _probe.tensors_in(probe.run())
    _, read = _probe.upstream([each.grad_fn for each in results], ())
    return {outer[module]: axis for module, axis in chosen.items() if module.weight not in read}


def _is_embedding(module: nn.Module) -> bool:
    is_plain = type(module).forward is nn.Embedding.forward and "forward" not in vars(module)
    has_own = _torch.module.parameters_of(module).get("weight") is not None
    return is_plain and has_own and module.max_norm is None and not module.sparse


def _without_weight(module: nn.Module, input: torch.Tensor) -> torch.Tensor:
    with with_attributes(module, {"weight": module.weight.detach()}):
        return type(module).forward(module, input)


def _likeness(block: nn.Module, group: Group, pure: bool) -> Any:
    """Equal for groups that one trial can speak for."""
    owner = block.get_submodule(group.owner)
    shapes = [_features(block.get_submodule(name)) for name in (*group.columns, group.row)]
    sizes = _attributes(owner, _COUNT, 1) | _attributes(owner, _WIDTH, 1)
    rates = tuple(bool(getattr(*each)) for each in rates_in(owner))
    return type(block), type(owner), group.columns, group.row, pure, rates, *shapes, *sizes.items()


def _splits_by_heads(module: nn.Module, size: int) -> bool:
    return (
        type(module).forward is nn.MultiheadAttention.forward
        and module.num_heads % size == 0
        and _torch.module.parameters_of(module).get("in_proj_weight") is not None
        and module.bias_k is None
        and not module.add_zero_attn
    )


def _groups(
    block: nn.Module, layers: dict[str, nn.Module], run: Run, size: int
) -> Iterator[tuple[Group, bool]]:
    """Each with whether nothing that has a gradient reaches its row but through its columns."""
    names = {module: name for name, module in layers.items()}
    calls = {names[module]: call for module, call in run.calls.items() if module in names}
    ends: dict[Any, str | None] = {call.node: name for name, call in calls.items()}
    if block in run.calls:
        ends[run.calls[block].source] = None
    taken: set[str] = set()
    for row, call in calls.items():
        reached, leaves = _probe.upstream([call.source], ends)
        sources = {ends[node] for node in reached}
        columns = tuple(name for name in calls if name in sources)
        if not columns or taken.intersection(columns):
            continue
        widths = [_features(layers[name])[1] for name in columns] + [_features(layers[row])[0]]
        if any(width % size for width in widths):
            taken.add(row)  # So that what it feeds is not taken for its row.
            continue
        taken.update(columns, [row])
        paths = [name.split(".")[:-1] for name in (*columns, row)]
        common = itertools.takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False))
        owner = ".".join(steps[0] for steps in common)
        yield Group(columns, row, owner), not leaves and None not in sources


def head_counts(module: nn.Module) -> list[int]:
    return list(_attributes(module, _COUNT, 1).values())


def _attributes(owner: nn.Module, names: re.Pattern[str], size: int) -> dict[str, int]:
    return {
        name: value // size
        for name, value in vars(owner).items()
        if type(value) is int and value > 0 and value % size == 0 and names.fullmatch(name)
    }


def _candidates(block: nn.Module, group: Group, run: Run, size: int) -> Iterator[Group]:
    owner = block.get_submodule(group.owner)
    columns = [block.get_submodule(name) for name in group.columns]
    counts, widths = _attributes(owner, _COUNT, size), _attributes(owner, _WIDTH, size)
    ratio, rest = divmod(_features(columns[0])[1], _features(block.get_submodule(group.row))[0])
    fused = len(columns) == 1 and not rest and 1 < ratio <= _MOST_FUSED
    given = run.calls[owner].input if owner in run.calls and owner is not block else None
    can_narrow = (
        given is not None
        and given.shape[-1] % size == 0
        and all(run.calls[each].input is given for each in columns)
    )
    changes = [counts, counts | widths, widths] if counts or widths else []
    for narrow, attributes, parts in itertools.product(
        [False, True] if can_narrow else [False],
        [{}, *changes],
        [ratio, 1] if fused else [1],
    ):
        yield replace(group, local=True, parts=parts, attributes=attributes, narrow=narrow)


def _most_local(
    block: nn.Module, group: Group, run: Run, probe: Probe, size: int, own_masks: bool
) -> Group:
    trial = _Trial(block, group, run, probe)
    draws, unseen = trial.randomness(group) if own_masks else (False, False)
    if unseen:
        return group
    for candidate in _candidates(block, group, run, size):
        if all(trial.passes(candidate, rank, size) for rank in range(size)):
            return replace(candidate, draws=draws)
    return group


class _Trial:
    """Plays one rank's part in this process. The columns give noise, and not their own outputs,
    which in a new model are too small for a wrong mixing of heads to show."""

    def __init__(self, block: nn.Module, group: Group, run: Run, probe: Probe) -> None:
        self._block, self._probe = block, probe
        self._owner, self._row = map(block.get_submodule, (group.owner, group.row))
        generator = torch.Generator().manual_seed(0)

        def noise(module: nn.Module) -> torch.Tensor:
            like = run.calls[module].output
            return torch.randn(like.shape, generator=generator).to(like)

        self._columns = {each: noise(each) for each in map(block.get_submodule, group.columns)}
        self._row_output = noise(self._row)
        self._row_input, self._output = self._play(group, 0, 1)

    def passes(self, group: Group, rank: int, size: int) -> bool:
        try:
            row_input, output = self._play(group, rank, size)
        except Exception:  # Most often a shape that no longer fits.
            return False
        expected = share_of(self._row_input, -1, 1, rank, size)
        return _close(row_input, expected) and _close(output, self._output)

    def randomness(self, group: Group) -> tuple[bool, bool]:
        """Whether, in training, random numbers are drawn for the share. And whether any others
        reach the row, as from `torch.rand(x.shape)`: on shares, every rank would get the same."""
        draws = []

        class OfOneSeed(Share):
            @staticmethod
            def next_seed() -> int:
                draws.append(True)
                return 0

        def row_input(seed: int) -> Any:
            def train(*_: Any) -> None:
                torch.default_generator.manual_seed(seed)
                if self._row_output.is_cuda:
                    torch.cuda.default_generators[self._row_output.device.index].manual_seed(seed)
                for module in self._owner.modules():
                    module.training = True

            with contextlib.ExitStack() as stack:
                for module in self._owner.modules():
                    buffers = {
                        name: copy.deepcopy(each)
                        for name, each in _torch.module.buffers_of(module).items()
                    }
                    kept = {"training": module.training, _torch.module.buffers: buffers}
                    stack.enter_context(with_attributes(module, kept))
                stack.enter_context(_probe.hooked([self._owner.register_forward_pre_hook(train)]))
                return self._play(group, 0, 1, OfOneSeed)[0]

        try:
            unseen = not _close(row_input(1), row_input(2))
        except Exception:  # It cannot train on so small an input.
            return True, False
        return bool(draws), unseen

    def _play(
        self, group: Group, rank: int, size: int, kind: Any = torch.Tensor
    ) -> tuple[Any, Any]:
        """What the row is given, and what the block then returns."""
        row_inputs = []

        def row(given: torch.Tensor) -> torch.Tensor:
            row_inputs.append(given.clone())
            return self._row_output.clone()

        def column(whole: torch.Tensor) -> Any:
            return lambda _: share_of(whole, -1, group.parts, rank, size).clone().as_subclass(kind)

        def narrow(_: nn.Module, args: Any, kwargs: Any) -> Any:
            hidden = _probe.hidden_in(args, kwargs)
            return _probe.replace((args, kwargs), hidden, share_of(hidden, -1, 1, 0, size))

        def hooks() -> list[Any]:
            register = self._owner.register_forward_pre_hook
            return [register(narrow, with_kwargs=True)] if group.narrow else []

        with contextlib.ExitStack() as stack:
            stack.enter_context(with_attributes(self._owner, group.attributes))
            stack.enter_context(with_attributes(self._row, {"forward": row}))
            for module, whole in self._columns.items():
                stack.enter_context(with_attributes(module, {"forward": column(whole)}))
            result = self._probe.result_of(self._block, hooks)
        return row_inputs[0], _probe.hidden_in(result)


@contextlib.contextmanager
def with_attributes(module: nn.Module, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: vars(module)[name] for name in attributes if name in vars(module)}
    vars(module).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(module)[name]
        vars(module).update(before)


def _close(one: torch.Tensor, other: torch.Tensor) -> bool:
    tolerance = max(1e-4, 4 * torch.finfo(other.dtype).eps)
    return bool(one.shape == other.shape and torch.allclose(one, other, tolerance, tolerance))
