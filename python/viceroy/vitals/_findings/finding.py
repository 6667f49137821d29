"""A finding, and the words that several kinds share."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from viceroy import _views
from viceroy._reports import finding as shown
from viceroy.vitals._readings import Reading

type InFull = Callable[[Reading], Reading]
"""Gives all that a rank has kept."""


@dataclass(frozen=True)
class Finding(shown.Finding):
    """With what the vitals need to follow it from one reading to the next."""

    proc_mesh_id: int
    procs: list[int]  # All that it concerns.
    fault: str  # The same as long as it is the same fault.
    series: str = ""  # In which it shows.
    step: int | None = None
    is_pending: bool = field(default=False)  # More is about to be known.

    def saved(self) -> dict[str, Any]:
        return dict(vars(self))


def finding(
    kind: str,
    culprits: Sequence[Reading],
    others: Sequence[Reading],
    message: str,
    fault: str = "",
    details: Sequence[str] = (),
    **more: Any,
) -> Finding:
    """`others` may include the culprits."""
    first = [*culprits, *others][0]
    ranks = sorted({each.rank for each in culprits if each.mesh == first.mesh})
    victims = sorted({each.rank for each in others if each.mesh == first.mesh} - set(ranks))
    procs = sorted({each.proc_rank for each in (*culprits, *others)})
    made = Finding(
        kind, ranks, message, first.mesh, victims, [*details], first.proc_mesh_id, procs, ""
    )
    return dataclasses.replace(made, fault=f"{kind} {fault}", **more)


def who(readings: Sequence[Reading]) -> str:
    """Such as "trainers ranks 0,2". The mesh of a torchrun script goes unnamed."""
    mesh = readings[0].mesh
    return _views.name_in(mesh, sorted({each.rank for each in readings if each.mesh == mesh}))


def subject(readings: Sequence[Reading]) -> str:
    """To begin a sentence. A mesh keeps its spelling."""
    return who(readings).capitalize() if readings[0].mesh == "ranks" else who(readings)


def at(place: str | None) -> str:
    return f" at {place}" if place else ""


def block(heading: str, lines: Sequence[str]) -> str:
    return "\n".join([f"{heading}:", *(f"  {line}" for line in lines)])
