"""Diagnoses a job that was started without Viceroy, from its stacks."""

from viceroy import _views
from viceroy._outside import hosts, worlds
from viceroy._outside.job import RunningJob
from viceroy.diagnosis import _stack_findings, _waits
from viceroy.diagnosis._report import Diagnosis

#: Seconds. The long watch follows if the short one cannot tell a hang from a slow step.
SHORT_WATCH, LONG_WATCH = 3.0, 10.0
_TIMEOUT = 20.0

_NO_LEDGER = (
    "This job has no ledger of its collectives, so only its stacks were compared. They do not show "
    "a collective's group, number or shapes, how long a wait has lasted, NaNs, or a rank that is a "
    "little late in each step. A job that Viceroy starts has a ledger."
)


def examine(job: RunningJob) -> Diagnosis:
    for seconds in SHORT_WATCH, LONG_WATCH:
        answers = hosts.ask(
            job, timeout=_TIMEOUT, watch=seconds, until_all_move=seconds == SHORT_WATCH
        )
        found = worlds.join(job, answers)
        sources = found.sources()
        seen = [
            [_waits.see(number, rank, found, sources) for number, rank in world.ranks.items()]
            for world in found.worlds
        ]
        if all(map(_stack_findings.is_settled, seen)):
            break

    report = Diagnosis([], sum(map(len, seen)))
    for world, ranks in zip(found.worlds, seen, strict=True):
        findings = _stack_findings.findings(world.name, ranks, world.gone, world.unseen, seconds)
        report.findings += findings
        if not findings and (places := _stack_findings.still_places(ranks)):
            proof = "That does not prove a hang"
            report.notes.append(f"{world.name}: {'; '.join(places)}. {proof}.")
        named = {rank for finding in findings for rank in finding.ranks}
        report.notes += _not_examined(world, ranks, named)
    report.notes += [*found.notes(), _NO_LEDGER]
    return report


def _not_examined(world: worlds.World, seen: list[_waits.Seen], named: set[int]) -> list[str]:
    reasons = {
        "no process is left": [rank for rank in world.gone if rank not in named],
        "not found. They run on hosts that were not read (see --hosts and --slurm-job), or have "
        "ended": world.unseen,
    }
    for each in seen:
        if each.state is _waits.State.UNREAD:
            why = "; ".join(world.ranks[each.rank].proc["notes"]) or "it runs no Python code"
            reasons.setdefault(why, []).append(each.rank)
    return [
        f"{_views.name_in(world.name, ranks)}: {why}." for why, ranks in reasons.items() if ranks
    ]
