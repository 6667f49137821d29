"""Serves a replayed actor its recorded inputs, and checks all that it does against the trace."""

import asyncio
import marshal
import os
import pickle
import re
from collections.abc import Awaitable, Callable
from types import CodeType, FrameType
from typing import Any, NoReturn

from viceroy._collectives import Collective, Rendezvous, Server
from viceroy._native.collective_writer import signature as signature_of
from viceroy._replay.format import attachments, digest, files, manifest, records, tensors, values
from viceroy._replay.format.result import Message, Result
from viceroy._replay.format.tape import Record, Tape
from viceroy._replay.inputs.journal import Failures, Journal, Keep, journal_set_to
from viceroy._replay.inputs.progress import Progress
from viceroy._replay.play import results
from viceroy._replay.play.coverage import Coverage
from viceroy._replay.play.listener import Abandon, Listener
from viceroy._replay.play.program import Program
from viceroy._replay.play.sandbox import Sandbox
from viceroy._replay.play.verdicts import Judge, describe
from viceroy._replay.state import anchors, checkpoint, frames, process_state
from viceroy._replay.state.gradients import GradientWatch
from viceroy._replay.state.own_code import is_programs_file

_ENDINGS = (records.RETURN, records.FAILURE)
_BOUNDARIES = (records.ANCHORS, records.GAP, records.CHECKPOINT)
#: Inputs that edited code may ask for more or less often than the recorded code did.
_INCIDENTAL = ("time.", "datetime.", "os.", "pathlib.", "random.", "torch.cuda.", "glob.")
#: Variables that libraries must read from the machine that they run on.
_OF_THE_MACHINE = re.compile(
    r"(PATH|HOME|DIR|CACHE|ROOT|PREFIX|TMP|TEMP|USER|LOGNAME|SHELL|TERM|LANG)$"
    r"|^(LD_|XDG_|LC_|PYTHON|VICEROY_|CUDA_|ATEN_|TORCHINDUCTOR_CPP_CACHE_)"
)
_NEVER_SET = re.compile(
    r"(PATH|HOME|TMPDIR)$|LD_|PYTHON|VICEROY_|XDG_|ATEN_|TORCHINDUCTOR_|TRITON_"
)


class Player(Journal, Server):
    """One run through a tape. It is lenient with edited source, and in a head that only rebuilds
    structure: outputs may then differ, and only a collective or an input that cannot be had afresh
    stops it."""

    def __init__(
        self, tape: Tape, program: Program, sandbox: Sandbox, tolerance: float, listener: Listener
    ) -> None:
        self.tape, self.program, self.listener, self.sandbox = tape, program, listener, sandbox
        self._variables = dict(
            marshal.loads(each[0]) for each in tape.in_preamble(records.VARIABLE)
        )
        self._anchored: list[Any] = []
        self._after_gap = False
        #: The checkpoints to pass before the values are true.
        self._until_checked: int = tape.manifest.get("checked_from", 0)
        self._is_a_layer = tape.manifest.get("kind") == "layer"
        self._gradients = GradientWatch()
        self.awaited: list[str] = []
        self.served_error: BaseException | None = None
        self.actor: Callable[[], object] = lambda: None
        self.progress = Progress()
        self.message = Message(0, "__init__")
        self.in_flight = 0
        self.last_return: tuple[CodeType, int] | None = None  # Of own code, by offset.
        self.unwinding: type[BaseException] | None = None
        self.result: Result | None = None
        self.coverage = Coverage(program, tape.manifest.get("failure", {}).get("frames", []))
        self.judge = Judge(self, tolerance)
        tape.on_aside = self._pass_over
        attachments.forget_placeholders()
        generators = tape.in_preamble(records.GENERATOR)
        process_state.restore({name.decode(): state for name, state, *_ in generators})

    @property
    def is_checked(self) -> bool:
        return not self._until_checked

    @property
    def _lenient(self) -> bool:
        return bool(self.program.edited or self._until_checked)

    def _pass_over(self, record: Record) -> None:
        if record[0] == records.FILE:
            self.sandbox.provide(record[1], in_turn=False)

    def take(self) -> list[bytes]:
        if not _is_incidental(self.tape.peek()):
            self.coverage.advanced()
        fields = self.tape.take()
        self.listener.advanced(self.tape)
        return fields

    def stalled(self) -> NoReturn:
        """Every task is waiting, and none for what comes next."""
        record = self.tape.peek()
        if record is None or record[0] == records.GAP:
            self.judge.run_out()
        self.judge.went_another_way(describe(record), "every task is waiting")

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
            self.judge.run_out(doing, blocks)
        if record[0] == kind and (key is None or record[1][index] == key.encode()):
            return self.take()
        if self.program.edited and self.is_the_failure(record):
            self.judge.gone(f"it raised {describe(record)}", doing)
        self.judge.went_another_way(describe(record), doing)

    def is_the_failure(self, record: Record) -> bool:
        return record[0] == records.FAILURE and self.tape.peek(1) is None

    def _skip_to(self, kind: int, index: int = 0, key: str | None = None) -> bool:
        """Passes over what may be left out, and says whether such an event is next."""
        skipped = 0
        while record := self.tape.peek(skipped):
            found, fields = record
            matches = found == kind and (key is None or fields[index] == key.encode())
            if matches or not _is_incidental(record):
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
            if self.is_the_failure(record):
                self.judge.gone(f"it raised {describe(record)}")
            self.take()
        else:
            got = digest.of(value, self.sandbox.unshadowed)
            expected = self._expect(records.RETURN, f"a return of {digest.show(got)}")[0]
            self.judge.compare("the returned value", digest.decode(expected), got)
        self.in_flight -= 1

    def _skip_to_ending(self) -> Record | None:
        while (record := self.tape.peek()) and record[0] not in (*_ENDINGS, *_BOUNDARIES):
            self.take()
        return record

    def fail(self, error: BaseException) -> None:
        if self.unwinding:
            raise self.unwinding
        if self._lenient:
            self._skip_to(records.FAILURE)
        self.judge.failed(error)

    def sent(self, to: str, value: object) -> None:
        if self._lenient and not self._skip_to(records.SEND, 1, to):
            return
        expected = self._expect(records.SEND, f"a message to {to}", 1, to)[0]
        got = digest.of(value, self.sandbox.unshadowed)
        self.judge.compare(f"the message to {to}", digest.decode(expected), got)

    # Inputs

    def input[T](self, name: str, fetch: Callable[[], T], draws: bool = False) -> T:
        incidental = name.startswith(_INCIDENTAL)
        if (
            self._is_a_layer
            or incidental
            and (self.unwinding or self._lenient and not self._skip_to(records.INPUT, 0, name))
        ):
            with journal_set_to(None):
                return fetch()
        blocks = name.startswith(("reply", "rendezvous"))
        doing = name if blocks else f"a read of {name}"
        return self._serve_input(name, self._expect(records.INPUT, doing, 0, name, blocks))  # type: ignore[no-any-return]

    def _serve_input(self, name: str, fields: list[bytes]) -> Any:
        _, raised, drawn, *data = fields
        with journal_set_to(None):
            value = values.loads(data)
            if drawn:
                process_state.restore(pickle.loads(drawn))
            self.listener.served("batch" if name == "DataLoader batch" else "input", name, value)
        if raised:
            raise value
        return value

    def _find(self, name: str) -> list[bytes] | None:
        return self.tape.take_aside(records.LOOKUP, name.encode(errors="backslashreplace"), False)

    def look_up[T](
        self, name: str, fetch: Callable[[], T], keep: Keep | None = None, draws: bool = True
    ) -> T:
        found = self._find(name)
        return self._serve_input(name, found) if found else fetch()

    def attempt[T](self, name: str, act: Callable[[], T], failures: Failures) -> T:
        if found := self._find(name):
            with journal_set_to(None):
                error = values.loads(found[3:])
            raise error
        return act()

    async def awaited_input[T](self, name: str, fetch: Callable[[], Awaitable[T]]) -> T:
        """The task waits as many times as it did, whatever it was waiting for."""
        self.awaited.append(name)
        try:
            while self.tape.next_kind() in (
                records.RESUME,
                records.MESSAGE,
                records.AMBIENT,
                *_BOUNDARIES,
            ):
                await asyncio.sleep(0)
        finally:
            self.awaited.remove(name)
        return self.input(name, fetch)  # type: ignore[return-value]

    def variable(self, name: str, value: str | None, own: bool) -> str | None:
        """It is also set, for the reads that are not in the trace: a library's after its first, and
        those that an edit adds."""
        if own:
            recorded = self.input(f"os.environ[{name!r}]", lambda: value)
        elif name in self._variables and not _OF_THE_MACHINE.search(name):
            recorded = self._variables.pop(name)
        else:
            return value
        if recorded != value and not _NEVER_SET.match(name):
            with journal_set_to(None):
                os.environ.pop(name) if recorded is None else os.environ.update({name: recorded})
        return recorded

    def copying_environment(self) -> None:
        recorded: dict[str, str] = self.look_up("os.environ", dict)
        os.environ.update({k: v for k, v in recorded.items() if not _NEVER_SET.match(k)})

    def _take_file(self, path: str) -> list[bytes] | None:
        with journal_set_to(None):
            original = self.sandbox.original(path)
        if not is_programs_file(original):
            return None
        return self.tape.take_aside(records.FILE, os.fsencode(original), False)

    def reading(self, path: str, mapped: bool = False) -> None:
        while found := self._take_file(path):
            self.sandbox.provide(found)
            if found[1] not in files.LOOKED_AT:
                return

    def looking(self, path: str, listing: bool) -> None:
        if found := self._take_file(path):
            self.sandbox.provide(found)
            if found[1] not in (*files.LOOKED_AT, files.MISSING):  # It is for an open to come.
                self.tape.put_back(records.FILE, [found[0], files.UNCHANGED, b""])

    # Collectives

    def rendezvous(self, rendezvous: Rendezvous) -> tuple[int, int]:
        given = (rendezvous.rank, rendezvous.size)
        return self.input("rendezvous", lambda: given)

    def joined(self, rendezvous: Rendezvous, error: BaseException | None) -> None:
        """`rendezvous` has served it."""

    def collective(self, collective: Collective) -> None:
        """`serve` is next, which unlike this may raise."""

    def defers_weights(self, size: int) -> bool:
        """The trace says, by having a record or not."""
        return True

    def serve(self, collective: Collective) -> None:
        from viceroy._replay.inputs import training

        if training.subscriber.journal() is not self:
            return results.fill_alone(collective)
        signature = signature_of(collective)
        fields = self._expect(records.COLLECTIVE, signature, 1, signature)
        number, _, contribution, sequence, *most = fields
        collective.sequence = int(sequence)  # As the peers counted, with those in any gap.
        self.progress.collectives = int(number)
        given = training.contribution(collective, *map(int, most[:1]))
        self._gradients.contributed(given, training.in_backward())
        for expected, got in zip(digest.decode(contribution), given, strict=False):
            self.judge.compare(f"this rank's input to {signature}", expected, got)
        result = self.tape.take_aside(records.RESULT, number, across_events=True)
        if result is None:
            if self.tape.peek() is None:
                self.judge.run_out(signature, blocks=True)
            self.judge.notes.append(f"{signature} in {self.message} had not finished by the end")
            return
        collective.peer, self.served_error, *keys = values.loads(result[1:2])
        if self.served_error is not None:
            raise self.served_error
        with journal_set_to(None):
            self.listener.contributing(collective)
            if keys:
                results.fill_from_attachments(collective, *keys)
            else:
                for output, data in zip(collective.outputs, result[2:], strict=True):
                    tensors.fill(output, data)
            self.listener.served("collective", signature, collective)

    # Steps and checkpoints

    def updating(self, optimizer: Any) -> None:
        if "non_finite_step" in self.tape.manifest:
            _, made_here = self._gradients.before_update(optimizer)
            if self._lenient:
                self._skip_to(records.STEP)
            if self.tape.peek() is None:
                self.judge.reached_gradients(made_here)

    def step(self, optimizer: Any, frame: FrameType) -> None:
        self.progress.stepped(optimizer)
        expected = digest.decode(self._expect(records.STEP, "an optimizer step")[0])
        if expected is not None:
            self.judge.compare("a sample of the weights", expected, self.progress.sample(optimizer))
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
                    self.judge.run_out()
                self._after_gap = True
            else:
                if self._after_gap:
                    self._load(fields, running)
                self._until_checked = max(self._until_checked - 1, 0)
            self.take()

    def _load(self, fields: list[bytes], running: list[FrameType]) -> None:
        counts, generators, in_call = pickle.loads(fields[0])
        if running and not in_call:
            self.unwinding, self.in_flight = Abandon, 0
            raise Abandon
        with journal_set_to(None):
            attachments.forget_placeholders()
            try:
                checkpoint.load(fields[1:], self._anchored, running, self.program.edited_names())
            except Exception as error:
                self.judge.diverge("the checkpoint", "to load", f"{type(error).__name__}: {error}")
            process_state.restore(generators)
            self.progress.restore(counts)
            self.message = Message(counts["messages"] - 1, self.message.method)
            self.coverage.loaded_checkpoint()
            self.listener.served("checkpoint", "", None)
        self._after_gap = False


def _is_incidental(record: Record | None) -> bool:
    return record is not None and (
        record[0] == records.SEND
        or (record[0] == records.INPUT and record[1][0].decode().startswith(_INCIDENTAL))
    )
