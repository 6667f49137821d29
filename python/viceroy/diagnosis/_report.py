"""The result of a diagnosis."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from viceroy._reports.finding import Finding as Finding
from viceroy._views import Report


@dataclass(repr=False)
class Diagnosis(Report):
    """What is wrong with a job, the most likely cause first. No findings means healthy."""

    _template = "diagnosis.html"

    findings: list[Finding]
    examined: int  # Procs.
    notes: list[str] = dataclasses.field(default_factory=list)  # What is too little for a finding.

    @property
    def summary(self) -> str:
        count = len(self.findings)
        findings = f"{count or 'No'} finding{'s' * (count != 1)}"
        return f"{findings} in {self.examined} proc{'s' * (self.examined != 1)}"

    def with_vitals(self, found: list[dict[str, Any]]) -> "Diagnosis":
        """Wrong numbers rank below a job that has stopped, and above one that is slow. A model that
        the user has named has been compared more thoroughly."""
        kinds = {each.kind for each in self.findings}
        added = [Finding(**each) for each in found if each["kind"] not in kinds]
        at = next((n for n, each in enumerate(self.findings) if each.kind == "straggler"), None)
        before, after = self.findings[:at], [] if at is None else self.findings[at:]
        return dataclasses.replace(self, findings=before + added + after)

    def __str__(self) -> str:
        parts = [f"{self.summary}.", *map(str, self.findings), "\n".join(self.notes)]
        return "\n\n".join(filter(None, parts))

    def to_json(self) -> dict[str, Any]:
        found = {"examined": self.examined, "findings": [item.to_json() for item in self.findings]}
        return found | {"notes": self.notes} if self.notes else found
