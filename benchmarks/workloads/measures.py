"""Measurements that are the same for every runtime. Each gives seconds."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

MANY = 64


class Workers(Protocol):
    def call_one(self, *args: Any) -> Any:
        """Starts a call on the first worker, and returns its future."""

    def wait(self, futures: list[Any]) -> None: ...

    def call_all(self) -> None: ...


def median_time(action: Callable[[], Any], times: int) -> float:
    """After a warm-up of a fifth as many."""
    samples = []
    for _ in range(times + times // 5):
        start = time.perf_counter()
        action()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[-times:])


def time_of_copy(action: Callable[[], Any], size: int) -> float:
    return median_time(action, max(5, min(200, (1 << 30) // size)))


def small(start: Callable[[int], Workers]) -> dict[str, float]:
    one = start(1)
    return {
        "round trip": median_time(lambda: one.wait([one.call_one()]), 2000),
        "pipelined": median_time(lambda: one.wait([one.call_one() for _ in range(1000)]), 5) / 1000,
    }


def large(start: Callable[[int], Workers]) -> dict[str, float]:
    """The worker reads a byte of every page, so that it really has the data."""
    import numpy
    import torch

    one = start(1)
    array, tensor = numpy.ones(64 << 20, numpy.uint8), torch.ones(64 << 20, dtype=torch.uint8)
    return {
        "array": median_time(lambda: one.wait([one.call_one(array)]), 15),
        "tensor": median_time(lambda: one.wait([one.call_one(tensor)]), 15),
    }


def wide(start: Callable[[int], Workers]) -> dict[str, float]:
    """The start includes the runtime's own, and not its import."""
    began = time.perf_counter()
    many = start(MANY)
    many.call_all()
    return {"start": time.perf_counter() - began, "call on all": median_time(many.call_all, 100)}


def main(start: Callable[[int], Workers]) -> None:
    measure = {"small": small, "large": large, "wide": wide}[sys.argv[1]]
    print("figures", json.dumps(measure(start)), flush=True)
