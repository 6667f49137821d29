"""What can be told of a model without running it."""

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

from viceroy import _torch

#: A run of a model's repeated layers, by their names in it.
type Stack = dict[str, nn.Module]

MICROBATCHES_FOR_EACH_STAGE = 4
COPIES_WHEN_TRAINED = 4  # The weight, its gradient, and Adam's two moments.
_MOST_NAMED = 8


class CannotSplit(ValueError):
    """The model does not allow what a dimension of the mesh asks for."""


def size_of(parameters: Iterable[nn.Parameter]) -> int:
    return sum(each.numel() for each in parameters)


def stacks_in(module: nn.Module, prefix: str = "") -> list[Stack]:
    """The outermost lists of blocks. A block is a layer that has layers and parameters."""
    children = {
        prefix + name: each
        for name, each in _torch.module.children_of(module).items()
        if each is not None
    }
    blocks = {
        name: child
        for name, child in children.items()
        if _torch.module.children_of(child)
        and size_of(child.parameters())
        and not _is_only_a_list(child)
    }
    if not _is_only_a_list(module):
        kinds = Counter(map(type, blocks.values())) if isinstance(module, nn.Sequential) else {}
        blocks = {name: child for name, child in blocks.items() if kinds.get(type(child), 0) > 1}
    others = [(name, child) for name, child in children.items() if name not in blocks]
    found = [stack for name, child in others for stack in stacks_in(child, f"{name}.")]
    return [blocks, *found] if blocks else found


def largest(stacks: list[Stack]) -> Stack:
    return max(stacks, key=lambda stack: size_of(nn.ModuleList(stack.values()).parameters()))


def _is_only_a_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def slots_in(module: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Each place that holds a parameter. One that is tied has several."""
    for owner in module.modules():
        for name, parameter in list(_torch.module.parameters_of(owner).items()):
            if parameter is not None:
                yield owner, name, parameter


def tied_in(module: nn.Module) -> set[nn.Parameter]:
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    return {parameter for parameter, count in uses.items() if count > 1}


def name_some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED]) + more


def describe(names: list[str]) -> str:
    """Such as "layers.0-3", of consecutive blocks."""
    return names[0] if len(names) == 1 else f"{names[0]}-{names[-1].rpartition('.')[2]}"
