"""Runs the whole model on a tiny input, to see how its layers are joined.

Names say little about a model that someone wrote by hand. Autograd's graph says what feeds what.
"""

import contextlib
import copy
import operator
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from viceroy import _patches
from viceroy._torch import pytree
from viceroy.spmd._structure import CannotSplit

type Node = Any  # Of autograd's graph.
type Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_BATCH, _LENGTH = 2, 5


class Stop(BaseException):
    """Leaves the model's `forward` with a value, past any `except Exception` of the user's."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass
class Call:
    """The one time that a module ran."""

    input: Any  # See `hidden_in`.
    source: Node  # What had made the input, which the module may since have changed in place.
    result: Any = None
    output: Any = None  # The result's first tensor. It has a node of its own.
    node: Node = None


@dataclass
class Run:
    result: Any = None
    #: In the order in which they began. Modules that ran twice are left out.
    calls: dict[nn.Module, Call] = field(default_factory=dict)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in pytree.leaves(value) if isinstance(each, torch.Tensor)]


def hidden_in(*values: Any) -> Any:
    """The activations among a layer's arguments or results: the first tensor of floats, or None."""
    return next((each for each in tensors_in(values) if each.is_floating_point()), None)


def replace(value: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    return pytree.map(lambda each: new if each is old else each, value)


def upstream(starts: Iterable[Node], ends: Collection[Node]) -> tuple[set[Node], set[torch.Tensor]]:
    """Walks back from `starts`. Gives the `ends` at which it stopped, and the leaves it met."""
    seen, todo, leaves = set(), list(starts), set()
    while todo:
        if (node := todo.pop()) is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.add(node.variable)
        elif node not in ends:
            todo += [source for source, _ in node.next_functions]
    return seen.intersection(ends), leaves


@contextlib.contextmanager
def hooked(handles: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for handle in handles:
            stack.callback(handle.remove)
        yield


@contextlib.contextmanager
def _no_checkpoints() -> Iterator[None]:
    """A reentrant checkpoint leaves one node in the graph for all the layers within it."""
    thread = threading.get_ident()

    def skipping(apply: Any) -> Any:
        def call(cls: type, run: Callable[..., Any], preserve: bool, *args: Any) -> Any:
            is_probed = threading.get_ident() == thread
            return run(*args) if is_probed else apply(cls, run, preserve, *args)

        return call

    with _patches.CHECKPOINTS.applied(apply=skipping):
        _patches.CHECKPOINTS.feature.require()
        yield


class Probe:
    """Each run leaves the model and the random generators as they were."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        self._model = model
        self._device = next(model.parameters()).device
        self._arguments = self._choose(example)
        self._is_made_up = example is None

    def lengthened(self, most: int) -> Iterator["Probe"]:
        """With ever shorter inputs, and at last this one. An example keeps its length."""
        tables = [x.num_embeddings for x in self._model.modules() if isinstance(x, nn.Embedding)]
        # On a GPU, a position beyond its table is an error from which no process recovers.
        length = min([most, *(rows // 2 for rows in tables)])
        while self._is_made_up and length > _LENGTH:
            longer, positions = copy.copy(self), torch.arange(length) % _LENGTH
            longer._arguments = pytree.map_only(
                torch.Tensor, operator.itemgetter((slice(None), positions)), self._arguments
            )
            yield longer
            length //= 4
        yield self

    def _choose(self, example: Any) -> Arguments:
        if isinstance(example, Mapping):
            tries: list[Arguments] = [((), dict(example))]
        elif example is not None:
            tries = [(example if isinstance(example, tuple) else (example,), {})]
        else:
            tries = [(args, {}) for args in self._guesses()]
        errors = []
        for arguments in tries:
            self._arguments = pytree.map_only(
                torch.Tensor, lambda each: each.to(self._device), arguments
            )
            try:
                self.run()
            except Exception as error:
                errors.append(error)
            else:
                return self._arguments
        name = type(self._model).__name__
        what = "the example" if example is not None else "made-up inputs"
        cause = f" ({type(errors[0]).__name__}: {errors[0]})" if errors else ""
        raise CannotSplit(
            f"{name} must run once to show how it can be split, and it failed on {what}{cause}. "
            "Pass a small input for its forward: parallelize(model, mesh, example=(tokens, ...))"
        ) from (errors[0] if errors else None)

    def _guesses(self) -> Iterator[tuple[Any, ...]]:
        """Tokens or vectors: alone, with targets or a memory, and with a starting position."""
        modules = list(self._model.modules())
        inputs = []
        if any(isinstance(each, nn.Embedding) for each in modules):
            inputs.append(torch.arange(_BATCH * _LENGTH).view(_BATCH, _LENGTH) % 3 % 2)
        if first := next((each for each in modules if isinstance(each, nn.Linear)), None):
            inputs.append(torch.ones(_BATCH, _LENGTH, first.in_features, dtype=first.weight.dtype))
        for each in inputs:
            yield from ((each,), (each, each), (each, 0))

    def run(self) -> Any:
        """What the model returns, or what a hook stops it with."""

        def traced(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().requires_grad_(tensor.is_floating_point()).clone()

        with self._as_a_trial():
            args, kwargs = pytree.map_only(torch.Tensor, traced, self._arguments)
            try:
                return self._model(*args, **kwargs)
            except Stop as stop:
                return stop.value

    @contextlib.contextmanager
    def _as_a_trial(self) -> Iterator[None]:
        """No dropout and no running statistics, and frozen parameters show in the graph."""
        training = [each for each in self._model.modules() if each.training]
        frozen = [
            each
            for each in self._model.parameters()
            if each.is_floating_point() and not each.requires_grad
        ]

        def set_trial(on: bool) -> None:
            for module in training:
                module.training = not on
            for parameter in frozen:
                parameter.requires_grad_(on)

        set_trial(True)
        devices = [self._device] if self._device.type == "cuda" else []
        try:
            with torch.random.fork_rng(devices), torch.enable_grad(), _no_checkpoints():
                yield
        finally:
            set_trial(False)

    def watch(self, modules: Iterable[nn.Module]) -> Run:
        run, repeated = Run(), set()

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            if module in run.calls:
                repeated.add(module)
            hidden = hidden_in(args, kwargs)
            run.calls[module] = Call(hidden, getattr(hidden, "grad_fn", None))

        def after(module: nn.Module, _: Any, result: Any) -> Any:
            call = run.calls[module]
            if (output := hidden_in(result)) is not None:
                call.output = output.clone()
                call.node = call.output.grad_fn
                result = replace(result, output, call.output)
            call.result = result
            return result

        def hooks(module: nn.Module) -> tuple[Any, Any]:
            return (
                module.register_forward_pre_hook(before, with_kwargs=True),
                module.register_forward_hook(after),
            )

        with hooked(handle for module in dict.fromkeys(modules) for handle in hooks(module)):
            run.result = self.run()
        run.calls = {module: call for module, call in run.calls.items() if module not in repeated}
        return run

    def result_of(self, module: nn.Module, hooks: Callable[[], Iterable[Any]]) -> Any:
        """Runs the model as far as the end of `module`, with the hooks that `hooks` registers."""

        def stop(module: nn.Module, args: Any, result: Any) -> None:
            raise Stop(result)

        with hooked(hooks()), hooked([module.register_forward_hook(stop)]):
            return self.run()
