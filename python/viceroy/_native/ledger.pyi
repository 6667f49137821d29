from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any, ClassVar

ISSUED: int
WAITING: int
FINISHED: int
FAILED: int
REFUSED: int
INFINITE: int
NAN: int
MOST_SCANNED: int

class Entry:
    """A named tuple, whose fields and their order are those of runtime/ledger/ring.hpp."""

    _fields: ClassVar[tuple[str, ...]]
    begun: float
    collecting: float
    detail: str
    device_seconds: float
    ended: float
    name: str
    on_device: bool
    ordinal: int
    peer: int
    received: Sequence[int]
    sent: Sequence[int]
    sequence: int
    site: int
    stack: int
    starved: float
    state: int
    step: int
    subject: int
    thread: int
    thread_name: str
    def __init__(self, *fields: Any, **named: Any) -> None: ...
    def __iter__(self) -> Iterator[Any]: ...
    def _replace(self, **fields: Any) -> Entry: ...

class Ring:
    def __init__(self, path: str | PathLike[str], capacity: int, sizes: int = 0) -> None: ...
    def add(
        self,
        name: str,
        state: int,
        site: int = 0,
        detail: str | bytes = "",
        subject: int = 0,
        sequence: int = 0,
        peer: int = -1,
        step: int = 0,
        stack: int = 0,
        thread_name: str = "",
    ) -> int: ...
    def begin(self, name: str, /) -> int:
        """`add(name, WAITING)`, but quicker."""
    def set_state(self, id: int, state: int, /) -> None: ...
    def restore(self, path: str, /) -> None: ...
    def clear(self) -> None: ...

class GpuFaults:
    def __init__(self, uuid: str, /) -> None: ...
    def poll(self) -> tuple[int, bool]: ...

def write_frames_on_crash(fd: int, /) -> None: ...
def reserve_signal_stack() -> None: ...
def diagnose(readings: str, /) -> str: ...
