"""Results that VERL takes for Ray's. It tests for `ObjectRef`, and gives those to `ray.get`."""

import concurrent.futures
import contextvars
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import GetTimeoutError

from viceroy import _patches
from viceroy.verl import _pools
from viceroy.verl._batches import packed

type Settle = Callable[[float | None], Callable[[], Any] | None]
"""Given a timeout, waits for a function that returns or raises the result. None at the timeout."""

_POLL_SECONDS = 0.002
_is_dispatching = contextvars.ContextVar("is_dispatching", default=False)


class Reference(ray.ObjectRef):  # type: ignore[misc]
    """One worker's result. A copy holds the value, so pickling it waits for that."""

    def __init__(self, settle: Settle) -> None:
        super().__init__(ray.ObjectRef.nil().binary())
        self.settle = settle

    def get(self, timeout: float | None = None) -> Any:
        if (outcome := self.settle(timeout)) is None:
            raise GetTimeoutError("Get timed out: a worker has not given its result yet")
        return outcome()

    def future(self) -> concurrent.futures.Future[Any]:
        """Ray's `await` comes here too."""
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def fetch() -> None:
            try:
                future.set_result(self.get())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=fetch, name="viceroy-verl-result", daemon=True).start()
        return future

    def __reduce__(self) -> tuple[Any, ...]:
        return holding, (packed(self.get()),)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return "<the result of a VERL worker on Viceroy>"


def holding(value: Any) -> Reference:
    return Reference(lambda _: lambda: value)


def _has_ours(references: Any) -> bool:
    return isinstance(references, list) and any(type(each) is Reference for each in references)


def dispatch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Meanwhile VERL puts no argument in Ray's store, which would start a cluster."""
    token = _is_dispatching.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _is_dispatching.reset(token)


def _getting(original: Any) -> Any:
    def get(object_refs: Any, *, timeout: float | None = None, **options: Any) -> Any:
        if isinstance(object_refs, Reference):
            return object_refs.get(timeout)
        if not _has_ours(object_refs):
            return original(object_refs, timeout=timeout, **options)
        if timeout is None:
            return [get(each) for each in object_refs]
        deadline = time.monotonic() + timeout
        return [get(each, timeout=max(0, deadline - time.monotonic())) for each in object_refs]

    return get


def _waiting(original: Any) -> Any:
    def is_ready(reference: Any, options: dict[str, Any]) -> bool:
        if isinstance(reference, Reference):
            return reference.settle(0) is not None
        return bool(original([reference], timeout=0, **options)[0])

    def wait(
        ray_waitables: Any, *, num_returns: int = 1, timeout: float | None = None, **options: Any
    ) -> Any:
        if not _has_ours(ray_waitables):
            return original(ray_waitables, num_returns=num_returns, timeout=timeout, **options)
        if not 0 < num_returns <= len(ray_waitables):
            raise ValueError(f"num_returns is from 1 to {len(ray_waitables)}, not {num_returns}")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            ready = [each for each in ray_waitables if is_ready(each, options)][:num_returns]
            if len(ready) == num_returns or time.monotonic() >= deadline:
                return ready, [each for each in ray_waitables if each not in ready]
            time.sleep(_POLL_SECONDS)

    return wait


def _putting(original: Any) -> Any:
    def parallel_put(data_list: Any, *args: Any, **kwargs: Any) -> Any:
        return list(data_list) if _is_dispatching.get() else original(data_list, *args, **kwargs)

    return parallel_put


# Also in a worker that is sent a reference.
if not _patches.VERL.apply(
    put=_putting,
    get=_getting,
    wait=_waiting,
    place=_pools.placing,
    check=_pools.checking,
):
    raise ImportError(f"viceroy.verl cannot run: {_patches.VERL.feature.off_because}")
