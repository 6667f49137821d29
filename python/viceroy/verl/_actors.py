"""The actor that holds one of VERL's workers."""

import contextlib
import inspect
import os
import re
import socket
from typing import Any

import torch

from viceroy._collectives import network
from viceroy.actor import Actor, concurrent_endpoint, context, endpoint
from viceroy.verl._batches import packed

type Arguments = dict[int | str, Any]
"""By position or by name."""

_ABOUT_OTHER_GPUS = re.compile(r"LOCAL_RANK|LOCAL_WORLD_SIZE|RAY_EXPERIMENTAL_NOSET_\w+")


def _choose_gpu(index: int) -> None:
    """As under Ray, a worker sees one."""
    if index >= (count := torch.cuda.device_count()):
        raise RuntimeError(
            f"this worker needs GPU {index}, and {os.uname().nodename} has {count}. Make the "
            "resource pools smaller, give them other hosts, stop the groups of other pools, or "
            "pass use_gpu=False"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)


class Ports(Actor):
    @endpoint
    def find(self, ports: range) -> tuple[str, int]:
        for port in ports:
            with contextlib.suppress(OSError), socket.socket() as probe:
                probe.bind(("", port))
                return network.host_address(), port
        raise RuntimeError(f"Could not find a free port in range {[ports.start, ports.stop]}")


class _Holder(Actor):
    def __init__(
        self, cls: type, args: Any, kwargs: Any, variables: dict[str, str], gpus: list[int] | None
    ) -> None:
        # A worker sees one GPU, its number 0. With Ray's variables, VERL would ask Ray for another.
        for name in [*filter(_ABOUT_OTHER_GPUS.fullmatch, os.environ)]:
            del os.environ[name]
        os.environ.update(variables)
        if gpus:
            _choose_gpu(gpus[context().actor_instance.rank.rank])
        self._arguments: dict[int, list[Arguments]] = {}
        self.worker = cls(*args, **kwargs)

    def _start(self, method: str, call: int, parts: int) -> Any:
        given = self._arguments.pop(call, [])
        if len(given) < parts:
            raise LookupError(f"the arguments of {method} did not arrive")
        arguments = {key: value for part in given for key, value in part.items()}
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        args = [arguments[index] for index in range(len(arguments) - len(kwargs))]
        if method == "__ray_call__":
            return args[0](self.worker, *args[1:], **kwargs)
        return getattr(self.worker, method)(*args, **kwargs)


class Worker(_Holder):
    @endpoint
    def give(self, call: int, arguments: Arguments) -> None:
        self._arguments.setdefault(call, []).append(arguments)

    @endpoint
    def drop(self, call: int) -> None:
        self._arguments.pop(call, None)

    @endpoint
    def run(self, method: str, call: int, parts: int) -> Any:
        return packed(self._start(method, call, parts))


class AsyncWorker(_Holder):
    """As under Ray, its calls interleave."""

    @endpoint
    async def give(self, call: int, arguments: Arguments) -> None:
        self._arguments.setdefault(call, []).append(arguments)

    @endpoint
    async def drop(self, call: int) -> None:
        self._arguments.pop(call, None)

    @concurrent_endpoint
    async def run(self, method: str, call: int, parts: int) -> Any:
        result = self._start(method, call, parts)
        return packed(await result if inspect.iscoroutine(result) else result)


def class_for(worker: type) -> type:
    return AsyncWorker if inspect.getmembers(worker, inspect.iscoroutinefunction) else Worker
