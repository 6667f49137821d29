"""Serves a replayed actor its recorded inputs, and checks all that it does against the trace."""

import asyncio
import json
import marshal
import pickle
import re
import sys
from collections.abc import Awaitable, Callable
from types import CodeType, FrameType
from typing import Any, NoReturn

from viceroy.collectives import Collective, Rendezvous, Server
from viceroy.replay._format import digest, files, manifest, records, tensors, values
from viceroy.replay._format.redaction import Secrets
from viceroy.replay._format.result import Divergence, Frame, Message, Result
from viceroy.replay._format.tape import Record, Tape
from viceroy.replay._inputs.journal import Journal, journal_set_to
from viceroy.replay._play.program import Program
from viceroy.replay._play.sandbox import Sandbox
from viceroy.replay._state import ambient, anchors, checkpoint, failure, frames
from viceroy.replay._state.owncode import own_frames
from viceroy.replay._state.progress import Progress

_ENDINGS = (records.RETURN, records.FAILURE)
_BOUNDARIES = (records.ANCHORS, records.GAP, records.CHECKPOINT)
#: Inputs that edited code may ask for more or less often than the recorded code did.
_INCIDENTAL = ("time.", "datetime.", "os.", "pathlib.", "random.", "torch.cuda.", "glob.")
#: Variables that libraries must read from the machine that they run on.
_OF_THE_MACHINE = re.compile(
    r"(PATH|HOME|DIR|CACHE|ROOT|PREFIX|TMP|TEMP|USER|LOGNAME|SHELL|TERM|LANG)$"
    r"|^(LD_|XDG_|LC_|PYTHON|VICEROY_|CUDA_|ATEN_|TORCHINDUCTOR_CPP_CACHE_)"
)


class Halt(BaseException):
    """Unwinds the replayed code: its run is over, or is to begin again."""


class Abandon(BaseException):
    """Unwinds the call in which the head ends, to load a checkpoint from between two messages."""


class Listener:
    """Follows a replay. Its methods run on the replaying thread, with no journal."""

    def message_begins(self, message: Message) -> None: ...

    def advanced(self, tape: Tape) -> None:
        """An event has been replayed."""

    def contributing(self, collective: Collective) -> None:
        """Its inputs are about to be overwritten by its result."""

    def served(self, kind: str, name: str, value: Any) -> None:
        """The actor is being given a "message", "batch", "input", "collective" or "checkpoint"."""

    def ended(self, result: Result, frame: FrameType | None, error: BaseException | None) -> None:
        """Before the replayed code is unwound."""


def _describe(record: Record) -> str:
    kind, fields = record
    if kind == records.INPUT:
        return f"a read of {fields[0].decode()}"
    if kind == records.COLLECTIVE:
        return fields[1].decode()
    if kind == records.SEND:
        return f"a message to {fields[1].decode()}"
    if kind == records.RETURN:
        return f"a return of {digest.show(digest.decode(fields[0]))}"
    if kind == records.FAILURE:
        return _raising(json.loads(fields[0]))
    return {records.STEP: "an optimizer step", records.RESUME: "a switch of tasks"}.get(
        kind, "a new message"
    )


def _raising(described: dict[str, Any]) -> str:
    where = "".join(f" at line {frame['line']}" for frame in described["frames"][-1:])
    return f"{described['type']}{where}: {described['text']}"


class Player(Journal, Server):
    """One run through a tape. With edited source the outputs may differ, and only a collective or
    an input that cannot be had afresh is a divergence."""

    def __init__(
        self, tape: Tape, program: Program, sandbox: Sandbox, tolerance: float, listener: Listener
    ) -> None:
        self.tape, self.program, self.listener = tape, program, listener
        self._sandbox, self._tolerance = sandbox, tolerance
        self._title = manifest.title(tape.manifest)
        self._lenient = bool(program.edited)
        self._variables = dict(
            marshal.loads(each[0]) for each in tape.in_preamble(records.VARIABLE)
        )
        self._anchored: list[Any] = []
        self._after_gap = False
        self._served_error: BaseException | None = None
        self._notes: list[str] = []
        self._awaited: list[str] = []
        self.actor: Callable[[], object] = lambda: None
        self.progress = Progress()
        self.message = Message(0, "__init__")
        self.in_flight = 0
        self.last_return: tuple[CodeType, int] | None = None  # Of own code, by offset.
        self.unwinding: type[BaseException] | None = None
        self.result: Result | None = None
        tape.on_aside = self._pass_over
        generators = tape.in_preamble(records.GENERATOR)
        ambient.restore({name.decode(): state for name, state, *_ in generators})

    def _pass_over(self, record: Record) -> None:
        if record[0] == records.FILE:
            self._sandbox.provide(record[1])

    def take(self) -> list[bytes]:
        fields = self.tape.take()
        self.listener.advanced(self.tape)
        return fields

    # Verdicts

    def conclude(self, result: Result, error: BaseException | None = None) -> NoReturn:
        """The first verdict stands, even if the replayed code catches what is raised here."""
        if self.result is None and self.unwinding is None:
            self.result, self.unwinding = result, Halt
            result.message = result.message or self.message
            result.notes += self._notes
            if result.outcome == "diverged":
                result.notes += [
                    f"the actor read {path}, which is not in the trace ({why}); "
                    f"give its place with --map {path}=NEW"
                    for path, why in self._sandbox.not_kept.items()
                ]
            with journal_set_to(None):
                stack = own_frames(sys._getframe())
                if stack and not result.frames:
                    result.frames = [Frame(**each) for each in failure.current_frames()]
                self.listener.ended(result, stack[-1] if stack else None, error)
        raise self.unwinding or Halt

    def here(self) -> Frame | None:
        if stack := own_frames(sys._getframe()):
            return Frame(**failure.place(stack[-1]))
        if self.last_return is None:
            return None
        code, offset = self.last_return
        line = next(line for _, end, line in code.co_lines() if offset < end)
        return Frame(**failure.place_in(code.co_filename, line or 0, code.co_name))

    def diverge(
        self, what: str, expected: str, got: str, raised: tuple[Any, BaseException] | None = None
    ) -> NoReturn:
        result = Result("diverged", f"the replay of {self._title} left the recording")
        if raised:
            result.frames, result.failure = (
                manifest.frames_of(raised[0]),
                manifest.error_of(raised[0]),
            )
        frame = result.frames[-1] if result.frames else self.here()
        result.divergence = Divergence(what, expected, got, self.message, frame)
        self.conclude(result, raised and raised[1])

    def _compare(self, what: str, expected: digest.Digest, got: digest.Digest) -> None:
        if not (found := digest.difference(expected, got, self._tolerance)):
            return
        if not self._lenient:
            self.diverge(what, digest.show(found[0]), digest.show(found[1]))
        if not any(note.startswith("the edit") for note in self._notes):
            self._notes.append(
                f"the edit first changed {what} in {self.message}. What came from other ranks "
                "after that is still what they sent to the old code"
            )

    def run_out(self, waiting_for: str | None = None, blocks: bool = False) -> NoReturn:
        """The tape has no more for the actor, which `blocks` if it is waiting for a peer."""
        recorded, title = self.tape.manifest, self._title
        death = manifest.recorded_death(recorded)
        if waiting_for is None and self._awaited:
            waiting_for, blocks = self._awaited[0], True
        if recorded.get("stopped") or self.tape.next_kind() == records.FAILURE:
            if "failure" in recorded:
                self.conclude(manifest.snapshot(recorded))
            self.conclude(Result("completed", f"{title} replayed to the end of its chosen steps"))
        if waiting_for and blocks and self.in_flight:
            fate = f"its process {death}" if death else "the trace was saved"
            text = f"{waiting_for} never returned: {title} was waiting in it when {fate}"
            error = {"type": "NeverReturned", "base": "TimeoutError", "text": text}
            self.conclude(Result("reproduced", f"{title} hung in {self.message}", failure=error))
        if manifest.crashed(recorded) and self.in_flight:
            if self._lenient:
                self._conclude_gone(f"its process {death}")
            self.diverge("the ending", f"the process {death}", waiting_for or "it ran on")
        fate = f"Its process {death}" if death else "The trace was saved"
        when = "during" if self.in_flight else "after"
        summary = f"{title} replayed to the end of the recording. {fate} {when} {self.message}"
        self.conclude(Result("completed", summary))

    def stalled(self) -> NoReturn:
        """Every task is waiting, and none for what comes next."""
        record = self.tape.peek()
        if record is None or record[0] == records.GAP:
            self.run_out()
        self.diverge("what the actor did next", _describe(record), "every task is waiting")

    def _conclude_gone(self, what: str, asking_for: str | None = None) -> NoReturn:
        summary = f"with the edit, the failure is gone. Without it {what}"
        if asking_for:
            self._notes.append(f"the replay stopped at {asking_for}, where the recording ends")
        self.conclude(Result("completed", summary))

    # Events

    def _expect(
        self, kind: int, doing: str, index: int = 0, key: str | None = None, blocks: bool = False
    ) -> list[bytes]:
        """Takes the next event, which must be of `kind` and have `key` in the field `index`."""
        if self.unwinding:
            raise self.unwinding
        if self._lenient:
            self._skip_to(kind, index, key)
        record = self.tape.peek()
        if record is None or record[0] == records.GAP:
            self.run_out(doing, blocks)
        if record[0] == kind and (key is None or record[1][index] == key.encode()):
            return self.take()
        if self._lenient and self._is_the_failure(record):
            self._conclude_gone(f"it raised {_describe(record)}", doing)
        self.diverge("what the actor did next", _describe(record), doing)

    def _is_the_failure(self, record: Record) -> bool:
        return record[0] == records.FAILURE and self.tape.peek(1) is None

    def _skip_to(self, kind: int, index: int = 0, key: str | None = None) -> bool:
        """Passes over what edited code may leave out, and says whether such an event is next."""
        skipped = 0
        while record := self.tape.peek(skipped):
            found, fields = record
            matches = found == kind and (key is None or fields[index] == key.encode())
            incidental = found == records.SEND or (
                found == records.INPUT and fields[0].decode().startswith(_INCIDENTAL)
            )
            if matches or not incidental:
                break
            skipped += 1
        else:
            matches = False
        if matches or key is None or not (kind == records.SEND or key.startswith(_INCIDENTAL)):
            for _ in range(skipped):
                self.take()
        return matches

    def begin(self) -> list[bytes]:
        fields = self.take()
        self.message = manifest.message_in(fields)
        self.progress.messages = self.message.index + 1
        self.in_flight += 1
        self.listener.message_begins(self.message)
        return fields

    def end(self, value: object) -> None:
        if self._lenient and (record := self._skip_to_ending()) and record[0] == records.FAILURE:
            if self._is_the_failure(record):
                self._conclude_gone(f"it raised {_describe(record)}")
            self.take()
        else:
            got = digest.of(value)
            expected = self._expect(records.RETURN, f"a return of {digest.show(got)}")[0]
            self._compare("the returned value", digest.decode(expected), got)
        self.in_flight -= 1

    def _skip_to_ending(self) -> Record | None:
        while (record := self.tape.peek()) and record[0] not in (*_ENDINGS, *_BOUNDARIES):
            self.take()
        return record

    def fail(self, error: BaseException) -> None:
        if self.unwinding:
            raise self.unwinding
        with journal_set_to(None):
            got, got_locals = failure.describe(error, Secrets())
        if self._lenient:
            self._skip_to(records.FAILURE)
        record = self.tape.peek()
        if record is None or record[0] == records.GAP:
            self._notes.append(f"past the end of the recording, the replay raised {_raising(got)}")
            self.run_out()
        if record[0] != records.FAILURE:
            self.diverge("what the actor did next", _describe(record), _raising(got), (got, error))
        last = self._is_the_failure(record)
        expected = json.loads(self.take()[0])
        self._compare_failures(expected, digest.decode(record[1][1]), (got, error), got_locals)
        self.in_flight -= 1
        if last:
            # Frames inside an input did not run again, and are shown as they were recorded.
            shown = got["frames"][: len(got_locals)] + expected["frames"][len(got_locals) :] * (
                not self._lenient
            )
            still = "still " * self._lenient
            result = Result("reproduced", f"{self._title} {still}raised in {self.message}")
            result.frames, result.failure = (
                manifest.frames_of({"frames": shown}),
                manifest.error_of(got),
            )
            self.conclude(result, error)

    def _compare_failures(
        self,
        expected: Any,
        expected_locals: Any,
        raised: tuple[Any, BaseException],
        got_locals: Any,
    ) -> None:
        got, error = raised

        def lines(described: Any, count: int) -> list[tuple[str, int]]:
            return [(each["function"], each["line"]) for each in described["frames"][:count]]

        if (
            expected["type"] != got["type"]
            or not digest.same_text(expected["text"], got["text"], self._tolerance)
            or not self._lenient
            and lines(expected, len(expected_locals)) != lines(got, len(got_locals))
        ):
            self.diverge("the exception", _raising(expected), _raising(got), raised)
        if self._lenient:
            return
        for frame, before, now in zip(got["frames"], expected_locals, got_locals, strict=False):
            for name in [name for name in before if name in now]:
                found = digest.difference(before[name], now[name], self._tolerance)
                # A collective that failed leaves anything in its tensors.
                if found and not (error is self._served_error and digest.is_array(found[0])):
                    what = f"the local `{name}` of {frame['function']}"
                    self.diverge(what, digest.show(found[0]), digest.show(found[1]), raised)

    def sent(self, to: str, value: object) -> None:
        if self._lenient and not self._skip_to(records.SEND, 1, to):
            return
        expected = self._expect(records.SEND, f"a message to {to}", 1, to)[0]
        self._compare(f"the message to {to}", digest.decode(expected), digest.of(value))

    # Inputs

    def input[T](self, name: str, fetch: Callable[[], T], draws: bool = False) -> T:
        incidental = name.startswith(_INCIDENTAL)
        if incidental and (
            self.unwinding or self._lenient and not self._skip_to(records.INPUT, 0, name)
        ):
            with journal_set_to(None):
                return fetch()
        blocks = name.startswith(("reply", "rendezvous"))
        doing = name if blocks else f"a read of {name}"
        _, raised, drawn, *data = self._expect(records.INPUT, doing, 0, name, blocks)
        with journal_set_to(None):
            value = values.loads(data)
            if drawn:
                ambient.restore(pickle.loads(drawn))
            self.listener.served("batch" if name == "DataLoader batch" else "input", name, value)
        if raised:
            raise value
        return value  # type: ignore[no-any-return]

    async def awaited_input[T](self, name: str, fetch: Callable[[], Awaitable[T]]) -> T:
        """The task waits as many times as it did, whatever it was waiting for."""
        self._awaited.append(name)
        try:
            while self.tape.next_kind() in (
                records.RESUME,
                records.MESSAGE,
                records.AMBIENT,
                *_BOUNDARIES,
            ):
                await asyncio.sleep(0)
        finally:
            self._awaited.remove(name)
        return self.input(name, fetch)  # type: ignore[return-value]

    def variable(self, name: str, value: str | None, own: bool) -> str | None:
        if own:
            return self.input(f"os.environ[{name!r}]", lambda: value)
        return value if _OF_THE_MACHINE.search(name) else self._variables.get(name, value)

    def reading(self, path: str) -> None:
        original = self._sandbox.original(path)
        key = original.encode(errors="surrogateescape")
        if files.is_the_programs(original) and (
            found := self.tape.take_aside(records.FILE, key, False)
        ):
            self._sandbox.provide(found)

    # Collectives

    def rendezvous(self, rendezvous: Rendezvous) -> tuple[int, int]:
        given = (rendezvous.rank, rendezvous.size)
        return self.input("rendezvous", lambda: given)

    def joined(self, rendezvous: Rendezvous, error: BaseException | None) -> None:
        """`rendezvous` has served it."""

    def collective(self, collective: Collective) -> None:
        """`serve` is next, which unlike this may raise."""

    def serve(self, collective: Collective) -> None:
        from viceroy.replay._inputs import training

        signature = training.signature(collective)
        fields = self._expect(records.COLLECTIVE, signature, 1, signature)
        number, _, contribution, sequence = fields[:4]
        collective.sequence = int(sequence)  # As the peers counted, with those in any gap.
        self.progress.collectives = int(number)
        pairs = zip(digest.decode(contribution), training.contribution(collective), strict=False)
        for expected, got in pairs:
            self._compare(f"this rank's input to {signature}", expected, got)
        result = self.tape.take_aside(records.RESULT, number, across_events=True)
        if result is None:
            if self.tape.peek() is None:
                self.run_out(signature, blocks=True)
            self._notes.append(f"{signature} in {self.message} had not finished by the end")
            return
        collective.peer, self._served_error = values.loads(result[1:2])
        if self._served_error is not None:
            raise self._served_error
        with journal_set_to(None):
            self.listener.contributing(collective)
            for output, data in zip(collective.outputs, result[2:], strict=True):
                tensors.fill(output, data)
            self.listener.served("collective", signature, collective)

    # Checkpoints

    def step(self, optimizer: Any, frame: FrameType) -> None:
        self.progress.stepped(optimizer)
        expected = digest.decode(self._expect(records.STEP, "an optimizer step")[0])
        if expected is not None:
            self._compare("a sample of the weights", expected, self.progress.sample(optimizer))
        self.cross_boundary(frames.program_frames(frame))

    def cross_boundary(self, running: list[FrameType]) -> None:
        """Finds the anchors if the head ends here, and loads a checkpoint if a gap follows."""
        while (record := self.tape.peek()) and record[0] in _BOUNDARIES:
            kind, fields = record
            if kind == records.ANCHORS:
                tasks, modules = self.progress.tasks, self.program.module_names()
                roots = anchors.roots_of(self.actor(), tasks, modules, running)
                self._anchored = anchors.follow(pickle.loads(fields[0]), roots)
            elif kind == records.GAP:
                if (self.tape.peek(1) or (None,))[0] != records.CHECKPOINT:
                    self.take()
                    self.run_out()
                self._after_gap = True
            elif self._after_gap:
                self._load(fields, running)
            self.take()

    def _load(self, fields: list[bytes], running: list[FrameType]) -> None:
        counts, generators, in_call = pickle.loads(fields[0])
        if running and not in_call:
            self.unwinding, self.in_flight = Abandon, 0
            raise Abandon
        with journal_set_to(None):
            try:
                checkpoint.load(fields[1:], self._anchored, running, self.program.edited_names())
            except Exception as error:
                self.diverge("the checkpoint", "to load", f"{type(error).__name__}: {error}")
            ambient.restore(generators)
            self.progress.restore(counts)
            self.message = Message(counts["messages"] - 1, self.message.method)
            self.listener.served("checkpoint", "", None)
        self._after_gap = False
