"""The WANTED record, which lists the values that the recorder has left where they are.

Its fields are the count of optimizer steps; the end of the head at which a replay loads the
checkpoint before it, if there is one; and then pairs of a listing and its samples. A listing is the
same at each step, so it is encoded once. Only the saving of a trace reads this record.
"""

import json
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_SAMPLE = "Q"  # 0 stands for none.


class Wanted(NamedTuple):
    """A value that is to be saved after a failure."""

    key: str
    size: int  # 0 if it is not known yet.
    #: Tells its content from an earlier or later one, in any rank that has it.
    stamp: str
    #: Whether the step cannot be replayed without it.
    needed: bool
    #: A weight that no optimizer holds. If it has moved, as an average of the others does after
    #: each step, the step may well replay without it.
    untrained: bool = False


def stamp(updates: int, sample: int = 0) -> str:
    return f"{updates}:{sample}"


def line(key: str, size: int, needed: bool, untrained: bool = False) -> bytes:
    """One value of a listing."""
    return b"%d %d %d %s\n" % (size, needed, untrained, json.dumps(key).encode())


def samples(packed: bytes | list[int]) -> array[int]:
    return array(_SAMPLE, packed)


def no_samples(count: int) -> array[int]:
    return samples([0]) * count


def end_of(fields: Sequence[bytes]) -> int | None:
    return int(fields[1]) if fields[1] else None


def read(fields: Sequence[bytes]) -> Iterator[Wanted]:
    for listing, packed in zip(fields[2::2], fields[3::2], strict=True):
        for text, sample in zip(listing.splitlines(), samples(packed), strict=True):
            size, needed, untrained, key = text.split(b" ", 3)
            flags = needed == b"1", untrained == b"1"
            yield Wanted(json.loads(key), int(size), stamp(int(fields[0]), sample), *flags)
