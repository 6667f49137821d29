"""What a GPU's trace needs to replay on a CPU: its facts, its random numbers, and a stand-in."""

import contextlib
import functools
import io
import re
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from viceroy import _patches, _torch
from viceroy._replay.inputs import taps
from viceroy._replay.inputs.journal import current

_DRAWS = re.compile(
    r"rand(n|int|perm)?(_like)?|(kaiming_|xavier_|trunc_)?(uniform|normal)_?"
    r"|(bernoulli|multinomial|poisson|exponential|random)_?"
)


def is_present(torch: Any) -> bool:
    return bool((torch.version.cuda or torch.version.hip) and torch.cuda.device_count())


def _picklable_properties(properties: Any) -> SimpleNamespace:
    fields = {name: getattr(properties, name) for name in dir(properties) if name[0] != "_"}
    return SimpleNamespace(**{k: v if isinstance(v, int) else str(v) for k, v in fields.items()})


def fact_tap(name: str, original: Any) -> Any:
    """For what own code asks about its GPU. A replay may have none, or another."""
    keep = _picklable_properties if name.endswith("get_device_properties") else None

    def tapped(*args: Any, **kwargs: Any) -> Any:
        if taps.is_compiling():
            return original(*args, **kwargs)
        if (journal := current.journal) is None or not taps.called_by_own_code(sys._getframe(1)):
            return original(*args, **kwargs)
        return journal.look_up(name, lambda: original(*args, **kwargs), keep, draws=False)

    return tapped


def tap_random_operators(torch: Any) -> None:
    """On this thread, makes their results inputs, since no CPU draws a GPU's numbers."""

    def dropout(func: Any, tensor: Any, args: Any, kwargs: Any) -> Any:
        """The result must keep its graph, so the input is the mask."""
        live: list[Any] = []

        def fetch() -> Any:
            with torch.random.fork_rng([tensor.device] if tensor.is_cuda else []):
                kept = func(torch.ones_like(tensor), *args, **kwargs) != 0
            live.append(func(tensor, *args, **kwargs))
            return kept

        assert current.journal is not None
        kept = current.journal.input("random dropout", fetch, draws=True)
        return live[0] if live else tensor * (kept.to(tensor.dtype) / (1 - kwargs["p"]))

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs, name = kwargs or {}, getattr(func, "__name__", "")
            if current.journal is None:
                return func(*args, **kwargs)
            if func is torch.nn.functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
                return dropout(func, args[0], args[1:], kwargs)
            if not _DRAWS.fullmatch(name):
                return func(*args, **kwargs)
            drawn = current.journal.input(f"random {name}", lambda: func(*args, **kwargs), True)
            target = (args[0] if args else kwargs["tensor"]) if name.endswith("_") else drawn
            if target is not drawn:
                target.data.copy_(drawn)
            return target

    Mode().__enter__()


def _on_cpu(torch: Any, value: Any) -> Any:
    """`value` may name a device, also by its index."""
    named = type(value) is int or isinstance(value, str) and value.partition(":")[0] == "cuda"
    if named or (isinstance(value, torch.device) and value.type == "cuda"):
        return torch.device("cpu")
    return value


def _without(names: tuple[str, ...], original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **{key: value for key, value in kwargs.items() if key not in names})

    return call


def _mesh_on_cpu(original: Any) -> Any:
    return lambda self, device_type, *args, **kwargs: original(self, "cpu", *args, **kwargs)


def _made_for_cpu(original: Any) -> Any:
    return lambda self, device="cuda", *args, **kwargs: original(self, "cpu", *args, **kwargs)


def _autocast_on_cpu(torch: Any, original: Any) -> Any:
    def initialize(
        self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        dtype = dtype or (torch.float16 if device_type == "cuda" else None)
        original(self, "cpu", dtype, *args, **kwargs)

    return initialize


class _NoStream(contextlib.nullcontext[None]):
    """For a stream or an event. On a CPU all is done in order, and at once."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def _ignore(self, *args: Any, **kwargs: Any) -> None: ...

    record = wait = wait_event = wait_stream = synchronize = _ignore

    def record_event(self, event: Any = None) -> Any:
        return event or self

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Any) -> float:
        return 1.0


def stand_in_if_absent(torch: Any) -> None:
    """Puts on the CPU whatever this thread asks a GPU for."""
    if is_present(torch):
        return

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = dict(kwargs or {})
            if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
                return args[0]
            if func is torch.Tensor.record_stream:
                return None
            if func in (torch.Tensor.to, _torch.tensor.parse_to):
                args = [_on_cpu(torch, each) for each in args]
            if "device" in kwargs:
                kwargs["device"] = _on_cpu(torch, kwargs["device"])
            kwargs.pop("pin_memory", None)
            return func(*args, **kwargs)

    def load_storage(data: bytes) -> Any:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)

    if _patches.NO_GPU.apply(
        ignore=lambda _: lambda *args, **kwargs: None,
        device=lambda _: lambda device: contextlib.nullcontext(),
        nccl_version=lambda _: lambda: (0, 0, 0),
        stream=lambda _: _NoStream,
        load_storage=lambda _: load_storage,
        ddp=functools.partial(_without, ("device_ids", "output_device")),
        join=functools.partial(_without, ("device_id",)),
        barrier=functools.partial(_without, ("device_ids",)),
        mesh=_mesh_on_cpu,
        scaler=_made_for_cpu,
        default_device=lambda original: lambda self, device: original(self, _on_cpu(torch, device)),
        autocast=functools.partial(_autocast_on_cpu, torch),
    ):
        Mode().__enter__()
        torch.serialization.register_package(0, lambda _: None, lambda storage, location: storage)
