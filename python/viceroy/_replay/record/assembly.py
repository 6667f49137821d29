"""Completes a rank's log with what it deferred, or falls back to a smaller trace where it must.

The agent's trace of the log is the base. The large values come from whichever process still has
them: the rank, its replicas, the holders of the other shards, or anyone who sees a file.
"""

import itertools
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from viceroy._replay.format import files, late, manifest, records
from viceroy._replay.format.tape import Record, Tape
from viceroy._replay.format.wanted import Wanted, end_of, read
from viceroy._replay.format.writer import new_trace
from viceroy._replay.record import keeper
from viceroy._replay.record.scrubbing import Scrubber
from viceroy._runtime.core import services
from viceroy._runtime.core.targets import Target
from viceroy._secrets import Secrets
from viceroy._views import format_bytes

LANE = "replay"
_HERE = -1  # In place of a rank: this process.
_SECONDS_TO_OFFER = 10
_SECONDS_FOR_A_PIECE = 30
_SECONDS_BETWEEN_REPORTS = 2
_LARGEST_MAPPED = 64 << 20  # A smaller one is attached, for what reads it other than by slices.
_MOST_OF_DATA = 1 << 30
_LEAST_FOR_STATE = 32 << 20


class _CannotSave(Exception):
    """Its text says why, to follow "since"."""


@dataclass
class _Stretch:
    records: list[Record] = field(default_factory=list)
    after_gap: bool = False
    #: The end of the head from which a replay loads its checkpoint.
    loaded_at: int | None = None


@dataclass
class _Streamed:
    """The events of a history, which may be too many to hold."""

    path: Path

    def __iter__(self) -> Iterator[Record]:
        return iter(Tape(self.path))


def _chain(tape: Tape) -> list[Record]:
    """The last stretch, behind just those parts of the head that lead to it."""
    stretches, ends, gap = [_Stretch()], list[int](), False
    for kind, fields in tape:
        if kind == records.GAP:
            gap = True
            continue
        if kind == records.CHECKPOINT:
            stretches.append(_Stretch(after_gap=gap, loaded_at=len(ends) - 1))
        elif kind == records.WANTED and (end := end_of(fields)) is not None:
            stretches[-1].loaded_at = end
        elif kind == records.ANCHORS:
            ends.append(len(stretches) - 1)
        stretches[-1].records.append((kind, fields))
        gap = False
    chain, at = list[Record](), len(stretches) - 1
    while (end := stretches[at].loaded_at) is not None:
        skips = not chain or stretches[at].after_gap or ends[end] != at - 1
        chain = [(records.GAP, [])] * skips + stretches[at].records + chain
        at = ends[end]
    return stretches[at].records + chain


def _wanted_in(events: list[Record]) -> list[Wanted]:
    return [each for kind, fields in events if kind == records.WANTED for each in read(fields)]


class Assembly:
    def __init__(
        self,
        mesh: Target | None,
        rank: int,
        base: Path,
        quota: int,
        kept: str | None,
        secrets: Secrets | None = None,
    ) -> None:
        """`kept` names the failure, if the rank has kept its layer. With no `mesh` the job is dead,
        and only this machine's files are left to attach."""
        self._rank, self._base, self._quota, self._kept = rank, base, quota, kept
        self._everyone = mesh and mesh.select(range(len(mesh.route.ranks)))
        tape = Tape(base)
        self._lacks_state = bool(tape.manifest.get("late")) and late.complete(tape)
        tape = Tape(base) if tape.manifest.get("late") else tape
        self._manifest, self._preamble = tape.manifest, tape.preamble
        self._scrubber = Scrubber(secrets)
        self._scrubber.learn(tape.manifest, itertools.chain(tape.preamble, tape))
        self._is_step = self._manifest.get("kind") == "step"
        self._needs: dict[str, str] = {}
        self._sources: dict[str, tuple[int, int]] = {}  # By key: who has it, and its size.

    def write(self, destination: Path) -> dict[str, Any]:
        """Returns the manifest."""
        stopped = self._manifest.get("stopped")
        try:
            if stopped and not stopped["kept"]:
                raise _CannotSave(
                    f"recording stopped at step {stopped['step']}, because {stopped['reason']}"
                )
            if self._lacks_state:
                raise _CannotSave("its GPU had not got as far as the step that Python was in")
            return self._whole(destination)
        except _CannotSave as error:
            why = str(error)
        try:
            return self._layer(destination, why)
        except _CannotSave as error:
            why += f", and {error}" * (self._is_step and self._kept is not None)
        step = self._manifest.get("failure", {}).get("step", 0)
        stopped = stopped or {"reason": why, "step": step, "kept": False}
        described = self._manifest | {"stopped": stopped | {"kept": False}, "fell_back": why}
        return self._write(destination, described, [], [])

    # What to attach

    def _whole(self, destination: Path) -> dict[str, Any]:
        if not self._is_step:
            return self._from(destination, _Streamed(self._base), 0, [])
        chain = _chain(Tape(self._base))
        checkpoints = [at for at, (kind, _) in enumerate(chain) if kind == records.CHECKPOINT]
        start = checkpoints[-1] if checkpoints else 0
        try:
            return self._from(destination, chain, start, _wanted_in(chain[start:]))
        except _CannotSave as first:
            # A job that resumes may step its optimizer once, to give it a state, and then load the
            # weights. Such a trace can be true from its start.
            if len(checkpoints) != 1 or any(kind == records.GAP for kind, _ in Tape(self._base)):
                raise
            events = [record for record in chain if record[0] != records.GAP]
            wanted = _wanted_in(events[:start] + events[start + 1 :])  # Not the checkpoint's own.
            try:
                return self._from(
                    destination, events, 0, [each._replace(needed=True) for each in wanted]
                )
            except _CannotSave:
                raise first from None

    def _from(
        self, destination: Path, events: Iterable[Record], start: int, deferred: list[Wanted]
    ) -> dict[str, Any]:
        """Its values are true from the event `start` on."""
        self._needs.clear()
        wanted = {each.key: each for each in deferred} | dict(self._wanted_files(events, start))
        room = (
            min(self._quota, shutil.disk_usage(destination.parent).free) - self._base.stat().st_size
        )
        chosen = self._choose(list(wanted.values()), room)
        described = self._manifest | {"needs": self._needs}
        if start:
            described["checked_from"] = sum(kind == records.CHECKPOINT for kind, _ in events)
        try:
            return self._write(destination, described, events, chosen)
        except OSError as error:
            raise _CannotSave(f"the whole of it could not be written: {error.strerror}") from None

    def _wanted_files(self, events: Iterable[Record], start: int) -> Iterator[tuple[str, Wanted]]:
        """A file of weights that was read before `start` is replaced by its outline."""
        for at, (kind, fields) in enumerate(events):
            if kind == records.FILE and fields[1] == files.PRIVATE:
                self._needs[os.fsdecode(fields[0])] = "its name says that it holds a secret"
            elif kind == records.FILE and fields[1] == files.LARGE:
                large = files.Large.decode(fields[2])
                key, is_weights = large.key(os.fsdecode(fields[0])), large.outline is not None
                if large.mapped:
                    if large.size <= _LARGEST_MAPPED:
                        yield key, Wanted(key, large.size, "mapped", False)
                elif not (is_weights and at < start):
                    yield key, Wanted(key, large.size, "", is_weights and self._is_step)

    def _choose(self, wanted: list[Wanted], room: int) -> list[Wanted]:
        needed = [each for each in wanted if each.needed]
        size = sum(each.size for each in needed)
        if needed and size > room:
            is_full = room + self._base.stat().st_size < self._quota
            limit = "the disk has room for" if is_full else "trace_quota is"
            most = format_bytes(max(room, 0) if is_full else self._quota)
            raise _CannotSave(f"the step takes {format_bytes(size)}, and {limit} {most}")
        self._find(wanted)
        if "exit" not in self._manifest:
            needed = [each for each in needed if each.key in self._sources or not each.untrained]
        if lacking := [each.key for each in needed if each.key not in self._sources]:
            raise _CannotSave(_explain(lacking[0], "exit" in self._manifest))
        room -= size
        left = {"file": _MOST_OF_DATA, "result": room, "value": max(size // 8, _LEAST_FOR_STATE)}
        sizes = {key: size for key, (_, size) in self._sources.items()}
        for each in sorted(wanted, key=lambda each: sizes.get(each.key, 0)):
            kind = each.key.partition(" ")[0]
            if each.needed:
                continue
            if each.key in sizes and sizes[each.key] <= min(room, left[kind]):
                needed.append(each)
                room, left[kind] = room - sizes[each.key], left[kind] - sizes[each.key]
            elif kind == "file" and not each.stamp:
                why = (
                    format_bytes(each.size)
                    if each.key in sizes
                    else "it has changed since it was read"
                )
                self._needs[each.key.split(" ", 3)[3]] = why
        return needed

    def _find(self, wanted: list[Wanted]) -> None:
        everyone = self._everyone
        others = [rank for rank in everyone.ranks if rank != self._rank] if everyone else []
        for ranks in ([_HERE], [self._rank], others) if everyone else ([_HERE],):
            # Only these have names that mean the same on another rank.
            kinds = ("",) if ranks == [self._rank] else ("weight ", "shard ", "file ")
            asked = [
                each
                for each in wanted
                if each.key not in self._sources and each.key.startswith(kinds)
            ]
            if not (asked and ranks):
                continue
            if everyone is None or ranks == [_HERE]:
                answers: dict[int, Any] = {_HERE: keeper.offers(0, asked)}
            else:
                target = everyone.select(ranks)
                answers = services.gather_on(
                    target,
                    keeper.offers,
                    everyone.id,
                    asked,
                    timeout=_SECONDS_TO_OFFER,
                    lane=LANE,
                )
            for rank, sizes in answers.items():
                for key, size in sizes.items() if isinstance(sizes, dict) else ():
                    self._sources.setdefault(key, (rank, size))

    def _layer(self, destination: Path, why: str) -> dict[str, Any]:
        if self._kept is None:
            raise _CannotSave("it did not raise")
        limit = min(self._quota, shutil.disk_usage(destination.parent).free)
        answer = self._await(self._ask(self._rank, keeper.layer, self._kept, limit))
        if isinstance(answer, str):
            raise _CannotSave(answer)
        name, made = answer
        self._scrubber.learn({}, made)
        try:
            return self._write(
                destination, manifest.of_layer(self._manifest, name, made, why), made, []
            )
        except OSError as error:
            raise _CannotSave(f"its layer could not be written: {error.strerror}") from None

    # Writing

    def _ask(self, rank: int, function: Any, *args: Any) -> Any:
        if rank == _HERE or self._everyone is None:
            return function(0, *args)
        return rank, services.run_on(
            self._everyone.select([rank]), function, self._everyone.id, *args, lane=LANE
        )

    def _await(self, asked: Any) -> Any:
        if isinstance(asked, list):
            return asked
        rank, future = asked
        try:
            answer = future.get(_SECONDS_FOR_A_PIECE)[rank]
        except TimeoutError:
            raise _CannotSave(f"rank {rank} has stopped answering") from None
        if isinstance(answer, services.Failure):
            raise _CannotSave(f"rank {rank} could not give its part: {answer.text}")
        return answer

    def _requests(self, chosen: list[Wanted]) -> Iterator[tuple[int, list[tuple[Wanted, int]]]]:
        """A rank, and about a piece's worth to ask of it."""
        for rank in dict.fromkeys(self._sources[each.key][0] for each in chosen):
            batch, total = list[tuple[Wanted, int]](), 0
            for each in [each for each in chosen if self._sources[each.key][0] == rank]:
                size = self._sources[each.key][1]
                for offset in range(0, size, keeper.PIECE):
                    batch.append((each, offset))
                    if (total := total + min(size - offset, keeper.PIECE)) >= keeper.PIECE // 2:
                        yield rank, batch
                        batch, total = [], 0
            if batch:
                yield rank, batch

    def _pieces(self, chosen: list[Wanted]) -> Iterator[tuple[str, Any]]:
        """The next request is under way while one answer is written."""
        requests, pending = self._requests(chosen), deque[tuple[Any, Any]]()
        while True:
            while len(pending) < 2 and (request := next(requests, None)):
                pending.append((request[1], self._ask(request[0], keeper.pieces, request[1])))
            if not pending:
                return
            batch, asked = pending.popleft()
            yield from zip((each.key for each, _ in batch), self._await(asked), strict=True)

    def _write(
        self,
        destination: Path,
        described: dict[str, Any],
        events: Iterable[Any],
        chosen: list[Wanted],
    ) -> dict[str, Any]:
        total, done = sum(self._sources[each.key][1] for each in chosen), 0
        scrubber = self._scrubber
        removed = scrubber.removed_from(described, itertools.chain(self._preamble, events))
        described = scrubber.manifest(described) | {"attached": total, "removed": removed}
        reported = time.monotonic() - _SECONDS_BETWEEN_REPORTS * (total > 4 * keeper.PIECE)
        with new_trace(destination, described) as writer:
            for kind, fields in itertools.chain(self._preamble, events):
                if kind != records.SECRET:
                    writer.add(kind, *scrubber.fields(kind, fields))
            writer.prefer_speed()
            for key, piece in self._pieces(chosen):
                if time.monotonic() >= reported + _SECONDS_BETWEEN_REPORTS:
                    reported = time.monotonic()
                    self._report(done, total)
                is_numbers = key.startswith(("weight ", "shard ", "result "))
                writer.add(
                    records.ATTACHMENT,
                    os.fsencode(key),
                    piece if is_numbers else scrubber.piece(piece),
                )
                done += memoryview(piece).nbytes
        return described

    def _report(self, done: int, total: int) -> None:
        title = manifest.title(self._manifest)
        print(
            f"viceroy: saving the trace of {title}: {done / total:.0%} of {format_bytes(total)}",
            file=sys.stderr,
            flush=True,
        )
        if self._is_step and self._everyone:
            services.tell(self._everyone, keeper.hold, self._everyone.id, lane=LANE)


def _explain(key: str, is_dead: bool) -> str:
    """Why a step cannot be saved without the value of this key."""
    kind, _, name = key.partition(" ")
    if kind == "weight" and is_dead:
        return f"the rank is dead, and no replica has the weights that its step began with ({name})"
    if kind == "weight":
        return f"the weights have changed since its step began ({name})"
    if kind == "shard":
        return f"the rank that holds shard {name} is dead, or its weights have changed"
    if kind == "file":
        return f"{name.split(' ', 2)[2]} has changed since it was read"
    return "what the step was given, by other ranks or in its batch, was too large to be kept"
