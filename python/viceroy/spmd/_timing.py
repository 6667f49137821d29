"""Measures the time and the memory of a model's blocks, with one at a time on the device."""

import contextlib
import copy
import functools
import itertools
import math
import operator
import resource
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from viceroy._replay.inputs.journal import current
from viceroy._torch import pytree
from viceroy.spmd import _meta, _probe, _structure
from viceroy.spmd._tensor_plan import with_attributes

_LENGTHS = {"cuda": 1024, "cpu": 128}
_MOST_RUNS, _ENOUGH_SECONDS = 6, 0.5
_NOISE = 1.5  # Times of the same operations that are within this factor count as equal.


class _Operations(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Any] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.seen.append((getattr(function, "__name__", ""), result.shape))
        return result


def measure(
    model: nn.Module, blocks: Sequence[nn.Module], probe: _probe.Probe, mesh: DeviceMesh
) -> tuple[list[float], list[float]] | None:
    """The seconds of each block, and the bytes of activations that it stores. What runs before the
    first or after the last counts for that one. Every rank gets the same figures: the least that
    any has seen. None if no rank could run the blocks, as when one does not fit."""
    index = torch.cuda.current_device() if mesh.device_type == "cuda" else None
    device = torch.device(mesh.device_type, index)
    operations = _operations_of_layers(model, probe)

    def on_this_rank() -> list[list[float]]:
        for longer in probe.lengthened(_LENGTHS.get(device.type, _LENGTHS["cpu"])):
            with contextlib.suppress(Exception):  # Most often a length beyond the model's.
                return _time_layers(operations, longer, device)
        return [[math.inf] * 2] * len(operations)

    journal = current.journal  # A replay must cut where the rank did.
    own = journal.input("times of blocks", on_this_rank) if journal else on_this_rank()
    figures = torch.tensor(own, dtype=torch.float64, device=device)
    for axis in range(mesh.ndim):
        dist.all_reduce(figures, dist.ReduceOp.MIN, group=mesh.get_group(axis))
    if figures.isinf().any():
        return None
    times, sizes = figures.T.tolist()
    seconds, stored, at = [0.0] * len(blocks), [0.0] * len(blocks), 0
    evened = without_noise(times, list(operations.values()))
    for layer, its_time, size in zip(operations, evened, sizes, strict=True):
        at = blocks.index(layer) if layer in blocks else at
        seconds[at] += its_time
        stored[at] += size
    return seconds, stored


def without_noise(times: list[float], kinds: list[Any]) -> list[float]:
    """Close times of one kind all become the least of them."""
    least: dict[Any, float] = {}
    evened = list(times)
    for at in sorted(range(len(times)), key=times.__getitem__):
        if times[at] > _NOISE * least.get(kinds[at], 0):
            least[kinds[at]] = times[at]
        evened[at] = least.get(kinds[at], 0)
    return evened


def _operations_of_layers(model: nn.Module, probe: _probe.Probe) -> dict[nn.Module, Any]:
    """The blocks and the other layers with weights, in the order of a pass, with what each runs.
    An embedding takes little time, and may be too large to make."""
    blocks = [block for stack in _structure.stacks_in(model) for block in stack.values()]
    inside = set(nn.ModuleList(blocks).modules())
    leaves = [each for each in model.modules() if each not in inside and not list(each.children())]
    others = [x for x in leaves if list(x.parameters()) and not isinstance(x, nn.Embedding)]
    found: dict[nn.Module, Any] = {}
    trained = {layer: _is_trained(layer) for layer in blocks + others}
    mode = _Operations()

    def end(layer: nn.Module, *_: Any) -> None:
        shapes = [each.shape for each in layer.parameters()]
        found[layer] = (type(layer), trained[layer], *shapes, *mode.seen)

    hooks = [layer.register_forward_pre_hook(lambda *_: mode.seen.clear()) for layer in trained]
    with _probe.hooked(hooks + [layer.register_forward_hook(end) for layer in trained]), mode:
        probe.run()
    return found


def _is_trained(layer: nn.Module) -> bool:
    return any(each.requires_grad for each in layer.parameters())


def _settings(layer: nn.Module) -> Any:
    """They may change the time of the same operations, as the size of a window does."""
    return tuple(
        (name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if type(value) in (bool, int, float, str) and not name.endswith(("idx", "index", "_id"))
    )


def _time_layers(
    operations: dict[nn.Module, Any], probe: _probe.Probe, device: torch.device
) -> list[list[float]]:
    """One pass, in which only the first layer of each kind runs. The others repeat its result."""
    figures = {layer: [0.0, 0.0] for layer in operations}
    known: dict[Any, tuple[float, int, Any]] = {}

    def run(layer: nn.Module, forward: Any, trained: bool, /, *args: Any, **kwargs: Any) -> Any:
        given = _probe.tensors_in((args, kwargs))
        kind = operations[layer], _settings(layer), *(each.shape for each in given)
        if kind not in known:
            known[kind] = _time(layer, forward, (args, kwargs), trained, device)
        seconds, stored, result = known[kind]
        figures[layer][0] += seconds
        figures[layer][1] += stored
        return _copied(result, given[0].device)

    with contextlib.ExitStack() as stack:
        for layer in operations:
            timed = functools.partial(run, layer, layer.forward, _is_trained(layer))
            stack.enter_context(with_attributes(layer, {"forward": timed}))
        probe.run()
    return list(figures.values())


def _copied(value: Any, device: torch.device) -> Any:
    def copied(each: Any) -> Any:
        if isinstance(each, torch.Tensor):
            return each.detach().to(device).requires_grad_(each.requires_grad).clone()
        return each if callable(each) else copy.deepcopy(each)  # Such as a cache of keys.

    return pytree.map(copied, value)


def _timed[T](device: torch.device, function: Callable[[], T]) -> tuple[float, T]:
    """Ranks may share cores, so the time in which others ran is left out, unless the call waits."""

    def now() -> list[float]:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        return [time.perf_counter(), time.thread_time(), usage.ru_nvcsw, usage.ru_nivcsw]

    before, result = now(), function()
    wall, busy, waits, preemptions = map(operator.sub, now(), before)
    return busy if device.type == "cpu" and preemptions and not waits else wall, result


def _time(
    layer: nn.Module, forward: Any, arguments: Any, trained: bool, device: torch.device
) -> tuple[float, int, Any]:
    """The least time of a few runs, the bytes that one stores, and its result. Gradients of the
    weights would double the memory, so they are taken to cost as much as that of the input."""

    def real(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.detach().to(device).contiguous()
        return moved if isinstance(tensor, nn.Parameter) else moved.clone()

    def note(tensor: torch.Tensor) -> torch.Tensor:
        stored[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    times: list[float] = []
    stored: dict[int, int] = {}
    with _meta.replaced(layer.modules(), real, only_meta=False):
        for count in itertools.count(1):
            args, kwargs = _copied(arguments, device)
            inputs = [each for each in _probe.tensors_in((args, kwargs)) if each.requires_grad]
            noting = torch.autograd.graph.saved_tensors_hooks(note, lambda each: each)
            with noting if count == 1 else contextlib.nullcontext():
                seconds, result = _timed(device, functools.partial(forward, *args, **kwargs))
            output = _probe.hidden_in(result)
            if inputs and output is not None and output.requires_grad:
                backward = functools.partial(
                    torch.autograd.grad, output, inputs, output.detach(), allow_unused=True
                )
                seconds += _timed(device, backward)[0] * (1 + trained)
            times.append(seconds)
            if count == _MOST_RUNS or (count > 1 and sum(times) > _ENOUGH_SECONDS):
                break
        for each in _meta.tensors_of(layer).values():
            stored.pop(each.untyped_storage().data_ptr(), None)
    return min(times), sum(stored.values()), _copied(result, torch.device("cpu"))
