"""The kinds of record in a trace. docs/trace-format.md gives the fields of each."""

import struct
from typing import Final

from viceroy._native import trace as native

# The store's own.
MANIFEST: Final = native.MANIFEST
GAP: Final = native.GAP
FAILURE: Final = native.FAILURE

# The preamble: what holds for the whole recording.
ACTOR: Final = 10
SOURCE: Final = 11
GENERATOR: Final = 12
VARIABLE: Final = 13
SECRET: Final = 14  # In a log only.

# Events on the actor's thread. Replay must meet them in exactly this order.
MESSAGE: Final = native.MESSAGE
RETURN: Final = native.RETURN
SEND: Final = 22
INPUT: Final = 23
COLLECTIVE: Final = native.COLLECTIVE
STEP: Final = 25
RESUME: Final = 26
ANCHORS: Final = 27
CHECKPOINT: Final = 28
AMBIENT: Final = 29

# Asides, which replay looks up when it needs them, and otherwise passes over.
RESULT: Final = native.RESULT
FILE: Final = 41
LOOKUP: Final = 42
WANTED: Final = native.WANTED
LATE: Final = 44  # In a log only, and there also in the preamble.

# After all the rest.
ATTACHMENT: Final = 50

PREAMBLE: Final = frozenset({ACTOR, SOURCE, GENERATOR, VARIABLE, SECRET, LATE})
ASIDES: Final = frozenset({RESULT, FILE, LOOKUP, WANTED})

#: The first field of a MESSAGE: its index, the actor's position in the slice that was called, its
#: kind on the wire, and whether a reply was wanted.
HEADING: Final = struct.Struct("<QIB?")
#: The field of a RESUME: the task's number, whether it was thrown into, and the loop's time.
RESUMPTION: Final = struct.Struct("<Q?d")
#: The third field of a FAILURE whose digests are those of `comparison`.
THOROUGH: Final = b"thorough"
