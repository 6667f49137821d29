from typing import Any

from viceroy._native.trace import Log

class CollectiveWriter:
    moved: int
    def __init__(self, log: Log, /, **given: Any) -> None: ...
    def issued(self, recorder: Any, collective: Any, /) -> None: ...
    def begin(self, recorder: Any, collective: Any, /) -> tuple[int, int]: ...
    def follow(
        self, collective: Any, sequence: int, digests: list[Any], in_backward: bool, /
    ) -> bool: ...
    def write(
        self, recorder: Any, collective: Any, number: int, digests: bytes, most: int, /
    ) -> None: ...

def signature(collective: Any, /) -> str:
    """What must be the same in a replay for the recorded result to be this call's."""

def digest_of_floats(tensor: Any, most: int, first: bool, /) -> Any: ...
