"""Chooses where `pp` cuts, so that no stage takes much more time or memory than the others."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.flop_counter import FlopCounterMode

from viceroy.spmd import _probe, _structure, _timing

_WORTH_MOVING = 1.05


def choose(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    probe: _probe.Probe,
    stages: int,
    mesh: DeviceMesh | None,
) -> list[int]:
    """The cuts. The blocks are timed on the ranks of `mesh`, if there is one."""
    work, weights, trained = _count(model, blocks, probe)
    counted = cuts([work, weights], stages)
    if mesh is None or len(blocks) == stages:
        return counted
    if not (measured := _timing.measure(model, blocks, probe, mesh)):
        return counted
    seconds, stored = measured
    state = [each * (_structure.COPIES_WHEN_TRAINED - 1) for each in trained]
    return improved(counted, [seconds, [*map(sum, zip(weights, state, stored, strict=True))]])


def improved(counted: list[int], costs: Sequence[Sequence[float]]) -> list[int]:
    """Counts are the same in every run, so their cuts stay unless `costs` show clearly better."""

    def heaviest(at: list[int]) -> float:
        return max(sum(x[a:b]) / sum(x) for x in costs if sum(x) for a, b in itertools.pairwise(at))

    best = cuts(costs, len(counted) - 1)
    return best if heaviest(counted) > _WORTH_MOVING * heaviest(best) else counted


def _count(model: nn.Module, blocks: Sequence[nn.Module], probe: _probe.Probe) -> list[list[int]]:
    """Each block's operations, bytes of weights, and bytes of trained ones, in the order of a pass.
    What runs before the first or after the last counts for that one."""
    work = [0] * len(blocks)
    held: list[dict[nn.Parameter, int]] = [{} for _ in blocks]
    counter, at, counted = FlopCounterMode(display=False), 0, 0

    def enter(index: int, *_: Any) -> None:
        nonlocal at, counted
        work[at] += counter.get_total_flops() - counted
        at, counted = index, counter.get_total_flops()

    def use(module: nn.Module, _: Any) -> None:
        held[at] |= {each: each.nbytes for each in module.parameters(recurse=module in blocks)}

    hooks = [
        block.register_forward_pre_hook(functools.partial(enter, index))
        for index, block in enumerate(blocks)
    ]
    hooks += [module.register_forward_pre_hook(use) for module in model.modules()]
    with _probe.hooked(hooks), counter:
        probe.run()
        enter(0)
    trained = [sum(size for x, size in each.items() if x.requires_grad) for each in held]
    return [work, [sum(each.values()) for each in held], trained]


def cuts(costs: Sequence[Sequence[float]], stages: int) -> list[int]:
    """Where each stage begins, and the end. A stage's load is the largest share that it has of any
    cost. The greatest load is least, and then the loads are as even as they can be."""
    sums = [[0, *itertools.accumulate(each)] for each in costs if sum(each)]
    count = len(costs[0])

    def load(start: int, end: int) -> float:
        return round(max((each[end] - each[start]) / each[-1] for each in sums), 9)

    # For each number of blocks: the loads of their best stages, greatest first, and the cuts.
    best: dict[int, tuple[list[float], list[int]]] = {0: ([], [0])}
    for stage in range(1, stages + 1):
        best = {
            end: min(
                (sorted([*loads, load(start, end)], reverse=True), [*made, end])
                for start, (loads, made) in best.items()
                if start < end
            )
            for end in range(stage, count - (stages - stage) + 1)
        }
    return best[count][1]
