"""Taps on torch: DataLoader batches, optimizer steps, seeds and collectives."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from viceroy import _collectives, _patches, _torch
from viceroy._collectives import Collective, Group, Rendezvous
from viceroy._replay.format import digest, stand_ins, tensors
from viceroy._replay.inputs.journal import Journal, current
from viceroy._replay.state import layer

SAMPLED = 1024

#: The optimizers that had no state when their first step began.
_began_empty: weakref.WeakSet[Any] = weakref.WeakSet()


class Batches:
    """A DataLoader's iterator in a replay, where there is no dataset and no worker."""

    def __init__(self, length: int | None) -> None:
        self._length = length

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the DataLoader's dataset has no len()")
        return self._length

    def __next__(self) -> Any:
        if current.journal is None:
            raise RuntimeError("in a replay, only the actor's own thread can read this DataLoader")
        return current.journal.input("DataLoader batch", self._run_out, draws=True)

    def _run_out(self) -> Any:
        raise StopIteration


def reduce_iterator(iterator: Any) -> tuple[Any, ...]:
    """How a recording holds a DataLoader's iterator."""
    try:
        return Batches, (len(iterator),)
    except TypeError:
        return Batches, (None,)


def _drawing_tap(name: str, original: Any) -> Any:
    """For an input that may use the random generators, whoever asks for it."""

    def tapped(*args: Any) -> Any:
        if current.journal is None:
            return original(*args)
        return current.journal.input(name, lambda: original(*args), draws=True)

    return tapped


def _untraced(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo's own way to leave a function out is slow, so it is used only while Dynamo traces."""
    disabled, is_compiling = _torch.dynamo.disable(hook), torch.compiler.is_compiling

    @_torch.never_compiled
    def call(optimizer: Any, args: Any, kwargs: Any) -> Any:
        return (disabled if is_compiling() else hook)(optimizer, args, kwargs)

    return call


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if current.journal is not None and not current.in_outer_step:
        current.journal.step(optimizer, sys._getframe(1))


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if (journal := current.journal) is None:
        return None
    if not optimizer.state:
        _began_empty.add(optimizer)
    closure = kwargs.get("closure") or (args[1] if len(args) == 2 else None)
    if not callable(closure):
        return journal.updating(optimizer)

    @functools.wraps(closure, updated=())
    def compute_gradients() -> Any:
        """Lightning runs the whole training step so."""
        loss = closure()
        journal.updating(optimizer)
        return loss

    if kwargs.get("closure"):
        return args, kwargs | {"closure": compute_gradients}
    return (args[0], compute_gradients), kwargs


def _autocast_tap(original: Any) -> Any:
    """By the time that a failure is described, its `with` blocks have been left."""

    def leave(self: Any, kind: Any, error: Any, traceback: Any) -> Any:
        if error is not None:
            layer.note_autocast(
                error, (self.device, self.fast_dtype, _torch.training.autocast_enabled(self))
            )
        return original(self, kind, error, traceback)

    return leave


def size_of_weights(optimizer: Any) -> int:
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return sum(tensors.local(parameter).nbytes for parameter in held)


def steps_taken(optimizer: Any) -> int:
    """By an optimizer that has just stepped, counting those before it was loaded if it does."""
    if optimizer in _began_empty:  # Its count may be on a GPU, which it would wait for.
        return 1
    state: Any = next(iter(optimizer.state.values()), None)
    return int(tensors.local(state.get("step", 1))) if isinstance(state, dict) else 1


def sampled_weights(optimizer: Any) -> Any:
    """The first `SAMPLED` elements of this tensor soon show it if a replay strays."""
    parameters = optimizer.param_groups[-1]["params"]
    return (
        weights
        if parameters and tensors.is_plain(weights := tensors.local(parameters[-1]))
        else None
    )


def sample_of(optimizer: Any) -> digest.Digest:
    weights = sampled_weights(optimizer)
    return None if weights is None else digest.of_first(weights, SAMPLED)


def in_backward() -> bool:
    return bool(_torch.autograd.backward_id() != -1)


def checked_inputs(collective: Collective) -> list[Any]:
    """Bytes are left out: they are pickles, with padding that was never initialised."""
    return [tensor for tensor in collective.inputs if tensor.dtype is not torch.uint8]


def contribution(collective: Collective, most: int = sys.maxsize) -> list[digest.Digest]:
    """Of `most` elements of each input."""
    return [digest.of_tensor(tensor, most) for tensor in checked_inputs(collective)]


class _Subscriber(_collectives.Subscriber):
    """Passes each collective to the journal of the actor that issued it."""

    takes_outputs = True

    def __init__(self) -> None:
        self._latest: Callable[[], Journal | None] = lambda: None

    def journal(self) -> Journal | None:
        if (journal := current.journal) is not None:
            self._latest = weakref.ref(journal)
            return journal
        # The backward pass of a model on a GPU runs on autograd's threads.
        return self._latest() if in_backward() else None

    def formed(self, what: Rendezvous | Group, error: BaseException | None) -> None:
        if isinstance(what, Rendezvous) and (journal := self.journal()):
            journal.joined(what, error)

    def issued(self, collective: Collective) -> None:
        if journal := self.journal():
            journal.collective(collective)

    def produced(self, collective: Collective) -> None:
        if take := collective.notes.pop(Journal, None):
            take(collective, None)

    def finished(self, collective: Collective, error: BaseException | None) -> None:
        if take := collective.notes.pop(Journal, None):
            take(collective, error)


subscriber = _Subscriber()


_LOADER_TAPS = {
    "begin": functools.partial(_drawing_tap, "DataLoader"),
    "advance": functools.partial(_drawing_tap, "DataLoader batch"),
}
_seed_tap = functools.partial(_drawing_tap, "torch.seed")


def prepare() -> None:
    """In the zygote."""
    _patches.LOADERS.prepare(**_LOADER_TAPS)
    _patches.TORCH_SEED.prepare(seed=_seed_tap)
    _patches.AUTOCAST.prepare(leave=_autocast_tap)


@functools.cache
def install() -> None:
    if _patches.LOADERS.apply(**_LOADER_TAPS):
        stand_ins.register(_patches.LOADERS.owner("advance"), reduce_iterator)
    _patches.TORCH_SEED.apply(seed=_seed_tap)
    _patches.AUTOCAST.apply(leave=_autocast_tap)
    register_optimizer_step_pre_hook(_untraced(_before_step))
    register_optimizer_step_post_hook(_untraced(_after_step))
    _collectives.subscribe(subscriber)
