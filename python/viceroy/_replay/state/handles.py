"""How a checkpoint holds calls in progress and channels, which cannot be pickled."""

from typing import Any

from viceroy._runtime.core import future
from viceroy._runtime.core.channel import PortReceiver
from viceroy._runtime.core.waiting import Source

ON_A_PORT = "reply on a port"


def input_name(source: Source) -> str:
    return str(vars(source).get("input_name", ON_A_PORT))


class _Unconnected(Source):
    def wait(self, *args: Any) -> Any:
        raise RuntimeError("replies that came to another thread than the actor's are not recorded")

    wait_async: Any = wait


def unconnected_source(name: str) -> Source:
    source = _Unconnected(None, None)  # type: ignore[arg-type]
    vars(source)["input_name"] = name
    return source


def reduce_handle(value: Any) -> Any:
    """How a checkpoint holds what cannot be sent: a call in progress, or a channel's receiver."""
    if isinstance(value, Source):
        return unconnected_source, (input_name(value),)
    if isinstance(value, PortReceiver):
        return PortReceiver, (value._source, value._ranked, value._once), {"_used": value._used}
    if isinstance(value, future.Future) and value._steps is None and value._error is None:
        if value._value is future._PENDING:
            return future.Future, (value._source, value._finish)
        return future.ready, (value._value,)
    return None
