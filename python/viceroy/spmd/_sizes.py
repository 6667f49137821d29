"""Chooses the sizes of `dp`, `tp` and `pp`, from an estimate of a step's memory and time."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from viceroy._replay.settings import parse_size
from viceroy._views import format_bytes, format_seconds
from viceroy.actor import ProcMesh
from viceroy.spmd import _structure, _tensor_plan
from viceroy.spmd._structure import CannotSplit

_USABLE = 0.9  # The rest is for the allocator, NCCL and workspaces.
_MOST_SHOWN = 6


@dataclass(frozen=True)
class _Option:
    pp: int
    dp: int
    tp: int
    memory: float
    seconds: float

    def __str__(self) -> str:
        sizes = f"pp={self.pp}, dp={self.dp}, tp={self.tp}"
        return f"{sizes}: {format_bytes(self.memory)} a rank, {format_seconds(self.seconds)} a step"


class Plan(dict[str, int]):
    """The sizes of `pp`, `dp` and `tp`, in the order for a mesh. Printing it gives the reasons."""

    explanation = ""

    def __str__(self) -> str:
        return self.explanation

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.explanation)


def _bytes(module: nn.Module) -> int:
    return sum(each.nbytes for each in module.parameters())


class Sizes:
    """What the shapes of a model's weights tell."""

    def __init__(self, model: nn.Module) -> None:
        parameters = list(model.parameters())
        stacks = _structure.stacks_in(model)
        blocks = [block for stack in stacks for block in stack.values()]
        self.depth = len(_structure.largest(stacks)) if stacks else 1
        self.count, self.bytes = _structure.size_of(parameters), _bytes(model)
        self.trained_bytes = sum(each.nbytes for each in parameters if each.requires_grad)
        self.in_blocks = _bytes(nn.ModuleList(blocks))
        #: What FSDP has whole at once: the rest, a block, and the next one.
        self.gathered = self.bytes - self.in_blocks + 2 * max(map(_bytes, blocks), default=0)
        inner = list(nn.ModuleList(blocks).modules()) or list(model.modules())
        matrices = [each for each in parameters if each.dim() == 2]
        in_blocks = {each for module in inner for each in module.parameters(recurse=False)}
        shapes = [(*each.shape, each.element_size()) for each in matrices if each in in_blocks]
        #: Bytes for each token: between blocks, saved within all of them, and of the logits.
        self.width = max((min(a, b) * size for a, b, size in shapes), default=0)
        widths = [max(a, b) * size for a, b, size in shapes]
        unfused = sum(max(_stored_by_activation(module) - 2, 0) for module in inner)
        self.saved = 4 * self.width * max(len(blocks), 1) + 1.5 * sum(widths)
        self.saved += unfused * max(widths, default=0)
        outer = [each for each in matrices if each not in in_blocks]
        self.logits = 3 * 4 * max((max(each.shape) for each in outer), default=0)
        self.largest_outer = max((each.nbytes for each in outer), default=0)
        heads = [count for module in inner for count in _tensor_plan.head_counts(module)]
        #: `tp` must divide it.
        self.divisor = math.gcd(*heads, *(side for shape in shapes for side in shape[:2])) or 1

    def memory(self, pp: int, dp: int, tp: int, batch: int, length: int) -> float:
        """The most that any rank holds: during the backward pass, or in the optimizer's step."""
        tokens, pieces = batch // dp * length, _microbatches(batch // dp, pp)
        blocks = math.ceil(self.depth / pp) / self.depth  # The share of the longest stage.
        stage = self.in_blocks * blocks + self.largest_outer if pp > 1 else self.bytes
        weights = stage / (dp * tp)
        gradients = weights * self.trained_bytes / self.bytes
        state = weights + (_structure.COPIES_WHEN_TRAINED - 1) * gradients

        saved = self.saved * blocks / tp
        last = (saved + self.logits) * (1 if pieces >= pp else pieces)  # 1F1B, or GPipe.
        passing = tokens / pieces * max(saved * min(pieces, pp), last)
        if pp > 1:  # A buffer for each microbatch, in both directions.
            passing += 2 * tokens * self.width
        if dp > 1:  # Microbatches keep a stage's weights and gradients whole between them.
            passing += 2 * (stage if pp > 1 else self.gathered) / tp
        # Adam's step makes one more tensor for each gradient.
        return float(state + max(passing, gradients))


def _stored_by_activation(module: nn.Module) -> int:
    """How many tensors it stores: one if it is fused, and more if it is a formula in Python."""
    is_named = re.search("gelu|silu|swish|activation", type(module).__name__.lower())
    if not is_named or list(module.parameters()) or list(module.buffers()):
        return 0
    stored: list[torch.Tensor] = []
    hooks = torch.autograd.graph.saved_tensors_hooks(stored.append, lambda _: None)
    with contextlib.suppress(Exception), torch.enable_grad(), hooks:  # It may take other inputs.
        module.forward(torch.ones(2, 2, device="cpu", requires_grad=True))
    return len({each.data_ptr() for each in stored if each.dim()})


def _microbatches(samples: int, pp: int) -> int:
    most = _structure.MICROBATCHES_FOR_EACH_STAGE * pp if pp > 1 else 1
    return max(n for n in range(1, most + 1) if samples % n == 0)


@dataclass(frozen=True)
class _Cluster:
    ranks: int
    per_host: int
    within: float
    between: float
    flops: float

    def link(self, span: int) -> float:
        """For a group whose ranks lie within so many neighbours."""
        return self.within if span <= self.per_host else self.between


def _options(model: Sizes, cluster: _Cluster, batch: int, length: int) -> Iterator[_Option]:
    ranks = cluster.ranks
    for tp in (n for n in range(1, cluster.per_host + 1) if not cluster.per_host % n):
        for pp in range(1, model.depth + 1):
            dp, rest = divmod(ranks, tp * pp)
            if rest or model.divisor % tp or batch % dp:
                continue
            tokens, pieces = batch // dp * length, _microbatches(batch // dp, pp)
            seconds = 6 * model.count * batch * length / ranks / cluster.flops
            seconds += 8 * (tp - 1) / tp * model.depth / pp * tokens * model.width / cluster.within
            seconds *= 1 + (pp - 1) / pieces
            moved = (2 * model.bytes + model.trained_bytes) / (tp * pp) * (dp - 1) / dp
            seconds += moved / cluster.link(dp * tp)
            seconds += 2 * (pp > 1) * tokens * model.width / cluster.link(ranks)
            yield _Option(pp, dp, tp, model.memory(pp, dp, tp, batch, length), seconds)


def plan(
    model: nn.Module,
    ranks: int | ProcMesh,
    memory: int | str = "80GiB",
    *,
    batch: int | None = None,
    length: int = 2048,
    ranks_per_host: int | None = None,
    links: tuple[float, float] = (300e9, 25e9),
    flops: float = 400e12,
) -> Plan:
    """The fastest sizes of `pp`, `dp` and `tp` that fit in each rank's `memory`, by an estimate.

    `model` may be on `meta`. A step has `batch` samples in all, by default one for each rank, of
    `length` tokens. `links` is a rank's bytes a second within a host and between hosts, and `flops`
    its operations a second. A mesh tells its `ranks_per_host`; otherwise that is up to 8."""
    if not isinstance(model, nn.Module) or not list(model.parameters()):
        raise TypeError(f"plan takes a torch.nn.Module with parameters, not {model!r}")
    if isinstance(ranks, ProcMesh):
        hosts = ranks._as_target().route.spans()
        ranks = len(ranks)
        ranks_per_host = ranks_per_host or ranks // len(hosts)
    batch = ranks if batch is None else batch
    for name, value in {"ranks": ranks, "batch": batch, "length": length}.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} is a positive integer, not {value!r}")
    if min(*links, flops, 1 if ranks_per_host is None else ranks_per_host) <= 0:
        raise ValueError("links, flops and ranks_per_host must be positive")
    limit = parse_size("memory", memory)
    cluster = _Cluster(ranks, min(ranks_per_host or 8, ranks), *links, flops)
    sized = Sizes(model)
    options = sorted(_options(sized, cluster, batch, length), key=lambda each: each.seconds)
    title = f"{type(model).__name__}, {sized.count:,} parameters, on {ranks} ranks"
    if not options:
        raise CannotSplit(
            f"{title}: no sizes multiply to that, where dp divides the batch of {batch}, tp "
            f"divides {sized.divisor} and a host's ranks, and pp is at most {sized.depth}"
        )
    fitting = [each for each in options if each.memory <= _USABLE * limit]
    if not fitting:
        least = min(options, key=lambda each: each.memory)
        raise CannotSplit(
            f"{title}, fits no plan: it needs {format_bytes(least.memory / _USABLE)} on each rank, "
            f"with pp={least.pp}, dp={least.dp}, tp={least.tp}, and has {format_bytes(limit)}. Use "
            "more ranks, a smaller batch or a smaller dtype"
        )
    best = fitting[0]
    chosen = Plan(pp=best.pp, dp=best.dp, tp=best.tp)
    faster = options[: options.index(best)]
    lines = [f"{title} of {format_bytes(limit)}, {batch} samples of {length} tokens (estimates)"]
    lines += [f"  chosen     {best}", *(f"  too large  {each}" for each in faster[-_MOST_SHOWN:])]
    lines += [f"  slower     {each}" for each in fitting[1:_MOST_SHOWN]]
    chosen.explanation = "\n".join(lines)
    return chosen
