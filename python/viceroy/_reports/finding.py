"""A finding, as diagnosis and the vitals give it."""

import dataclasses
import textwrap
from typing import Any


@dataclasses.dataclass(frozen=True)
class Finding:
    """One fault. `ranks` are its culprits in `mesh`, and empty where no rank is at fault."""

    kind: str
    ranks: list[int]
    message: str
    mesh: str
    victims: list[int]
    details: list[str]  # Stacks and last output: blocks of lines, each under a heading.

    def __str__(self) -> str:
        details = [textwrap.indent(block, "  ") for block in self.details]
        return "\n".join([f"[{self.kind}] {self.message}", *details])

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Finding)}
