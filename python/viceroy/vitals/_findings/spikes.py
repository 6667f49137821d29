"""A loss or a gradient that has jumped, on some ranks or on all."""

import statistics
from typing import Any

from viceroy._views import alerts, count
from viceroy.vitals import _records
from viceroy.vitals._findings.finding import Finding, InFull, at, block, finding, who
from viceroy.vitals._readings import Reading

type Spike = dict[str, Any]  # As _rank/spike_reports.py writes it.

_AFTERMATH = 50  # Steps in which one spike may cause others.
_MOST_FINDINGS = 3
FACTOR_FOR_ALL, _FACTOR_FOR_GOOD = 10, 100


def peers_of(reading: Reading, readings: list[Reading]) -> list[Reading]:
    """Those that compute the same on other data, and itself."""
    if not int(group := reading.group, 16):
        return [reading]
    return [each for each in readings if each.group == group]


def _is_shared(spike: Spike, calm: Reading) -> bool:
    """Whether a rank that did not count it as a spike had a higher loss too. If that can no longer
    be told, a loss that stayed high is taken for a change that all ranks had."""
    losses = {each.step: each.loss for each in _records.steps_in(calm.steps)}
    before = [losses[n] for n in range(spike["step"] - 32, spike["step"]) if n in losses]
    if spike["step"] not in losses or not before:
        return spike["step"] < min(losses, default=0) and "returned" not in spike
    if spike["of"] != "loss" or min(before) <= 0:
        return False
    rise = losses[spike["step"]] / statistics.median(before)
    return losses[spike["step"]] > max(before) and rise > (spike["value"] / spike["usual"]) ** 0.5


def _matters_for_all(spike: Spike) -> bool:
    """A program may change its loss on purpose. That stays, and is not this large."""
    if spike["of"] != "loss":
        return False
    is_high = spike.get("step_loss", 0) >= FACTOR_FOR_ALL * spike.get("usual_step_loss", 1) > 0
    is_huge = spike["value"] >= _FACTOR_FOR_GOOD * max(spike["usual"], spike["start"])
    return is_huge or (is_high and "returned" in spike)


def _message(spike: Spike, ranks: list[Reading], calm: list[Reading]) -> str:
    size = f"to {spike['value']:.3g}, from about {spike['usual']:.3g}"
    what = f"loss of {who(ranks)} jumped {size},"
    if spike["of"] != "loss":
        what = f"gradient of {who(ranks)} jumped {spike['value'] / spike['usual']:,.0f}-fold"
    sentences = [f"The {what} in step {spike['step']}{at(spike['line'])}."]
    if calm:
        sentences.append(f"That of {who(calm)} did not, so look at its batch.")
    elif len(ranks) > 1:
        sentences.append(
            "All had it at once, so the cause is one that they share, such as the learning rate or "
            "the last update."
        )
    if layers := spike.get("layers"):
        name, norm, usual = layers[0]
        which = "After any reduction, the" if spike["are_reduced"] else "The"
        sentences.append(f"{which} gradient rose most in layer `{name}`, {norm / usual:.3g} times.")
    if "returned" in spike and spike["of"] == "loss":
        sentences.append(f"It was back after {count(spike['returned'] - spike['step'], 'step')}.")
    if "batch" in spike:
        sentences.append(f"Its batch is kept: `torch.load({spike['batch']!r})`.")
    if spike.get("trace"):
        sentences.append(f"To run the step again: {alerts.replay_command()} {spike['trace']}")
    return " ".join(sentences)


def _finding(
    alerted: list[tuple[Reading, Spike]], readings: list[Reading], in_full: InFull
) -> Finding | None:
    """`alerted` are of one step. A gradient's spike may have come from another rank's loss."""
    of_loss = [each for each in alerted if each[1]["of"] == "loss"]
    alerted = of_loss or alerted
    first, spike = max(alerted, key=lambda each: (bool(each[1].get("trace")), "batch" in each[1]))
    ranks, step = [each for each, _ in alerted], spike["step"]
    spiked = {each.proc_rank for each in ranks}
    peers = peers_of(first, readings)
    calm = [each for each in peers if each.proc_rank not in spiked]
    is_pending = any(each["is_pending"] for _, each in alerted)
    if calm:
        witness = in_full(calm[0])
        is_pending |= all(each.step < step for each in _records.steps_in(witness.steps)[-1:])
        if _is_shared(spike, witness):
            ranks, calm = peers, []
    if not calm and not _matters_for_all(spike):
        return None
    rows = [
        f"{name}: {norm:.3g}, from {usual:.3g}" for name, norm, usual in spike.get("layers", [])
    ]
    return finding(
        "spike",
        ranks if calm or len(ranks) == 1 else [],
        peers,
        _message(spike, ranks, calm),
        str(step),
        [block("Gradient norms by layer", rows)] * bool(rows),
        series="loss" if of_loss else "grad_norm",
        step=step,
        is_pending=is_pending,
    )


def find(readings: list[Reading], in_full: InFull) -> list[Finding]:
    by_step: dict[int, list[tuple[Reading, Spike]]] = {}
    for each in readings:
        for spike in each.alerts.get("spikes", ()):
            by_step.setdefault(spike["step"], []).append((each, spike))
    found: list[Finding] = []
    last = -_AFTERMATH
    for step in sorted(by_step)[: 4 * _MOST_FINDINGS]:
        if step - last >= _AFTERMATH and (made := _finding(by_step[step], readings, in_full)):
            found.append(made)
            last = step
    return found[:_MOST_FINDINGS]
