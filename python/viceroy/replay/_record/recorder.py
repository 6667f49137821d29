"""Writes down one actor's inputs, and digests of its outputs. It never fails the actor."""

import functools
import json
import marshal
import os
import pickle
import sys
import weakref
from collections.abc import Awaitable, Buffer, Callable
from time import monotonic, thread_time, time
from types import FrameType
from typing import Any

import viceroy
from viceroy._native import trace as native
from viceroy._runtime import hooks, sources
from viceroy._runtime.wire import Message
from viceroy.collectives import Collective, Rendezvous
from viceroy.replay._format import digest, files, records, values
from viceroy.replay._format.redaction import Secrets
from viceroy.replay._format.tensors import Bytes
from viceroy.replay._inputs import gpu
from viceroy.replay._inputs.journal import Journal, Unjournalled, current, journal_set_to
from viceroy.replay._record import process
from viceroy.replay._record.retention import STRETCH, Allowance, Mark, Retention
from viceroy.replay._state import ambient, anchors, failure, frames, owncode
from viceroy.replay._state.progress import Progress
from viceroy.replay.settings import Settings
from viceroy.views import format_bytes

_LOOK_EVERY = 40  # Messages, for a checkpoint that is due.
# A look costs as much as an empty call, so messages that come this fast get fewer.
_LOOK_EVERY_WHEN_BRISK, _BRISK_SECONDS = STRETCH // 2, 0.0005
# What recording may take at a stretch, above its share. Large messages get little: they cost
# several times more to write down than to deliver.
_BURST_SECONDS = 5
_BURST_SECONDS_FOR_MESSAGES = 0.25
_SETTLING_STEPS = 3  # DDP rebuilds its buckets in the second step.


def guarded[**P](method: Callable[P, None]) -> Callable[P, None]:
    """For a method that does more than append: its time counts against the budget, its own reads of
    clocks and files are no inputs, and its failure stops the recording."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        recorder: Recorder = args[0]  # type: ignore[assignment]
        journal, current.journal = current.journal, None
        started = thread_time()
        try:
            method(*args, **kwargs)
        except Exception as error:
            recorder.stop_for(error)
        finally:
            current.journal = journal
        recorder.charge(thread_time() - started)

    return call


class Recorder(Journal):
    """Its methods run on the actor's thread, except where they say otherwise."""

    def __init__(
        self, directory: str, settings: Settings, about: dict[str, Any], roots: Callable[[], Any]
    ) -> None:
        """`roots` gives the objects from which the actor's state can be reached."""
        self._settings, self._roots = settings, roots
        bounded = settings.mode == "auto"
        budget, quota = (settings.budget, settings.host_quota) if bounded else (None, None)
        self._log = native.Log(
            directory, budget, quota, os.path.dirname(os.path.dirname(directory))
        )
        self._secrets = Secrets()
        # The writer hides what it holds from the collector, so it must not hold this recorder.
        this = weakref.proxy(self)
        self.writer = native.MessageWriter(
            self._log,
            lambda message: this._begin(message),
            lambda value: this.output(records.RETURN, value),
        )
        self.progress = Progress(self.writer)
        self._retention = Retention(self._log, settings.budget, self._secrets.scrub, self.progress)
        self._files = files.Keeper()
        self._stopped = False
        self._why_stopped: dict[str, Any] | None = None
        self._head_closed = False
        self._optimizer_steps = 0
        self._call_start = (-1, self._retention.start)  # A message's index, and its first step.
        self._allowance = Allowance(_BURST_SECONDS, settings.time_budget)
        self._message_allowance = Allowance(_BURST_SECONDS_FOR_MESSAGES, settings.time_budget)
        self._unfinished: dict[int, Callable[[], None] | None] = {}  # Collectives, by number.
        self._sources: set[str] = set()
        self._variables: set[str] = set()
        self._seen_modules = 0
        self._software: dict[str, Any] = {}
        self._had_non_finite = False
        self._tasks_before: set[int] = set()
        self._last_look = (0, 0.0)  # A message's index, and the time.
        self._note(
            viceroy=viceroy.__version__,
            actor=about,
            mode=settings.mode,
            started=time(),
            host=os.uname().nodename,
            pid=os.getpid(),
            cwd=os.readlink("/proc/self/cwd"),
            python=process.python(),
            cpu=process.cpu(),
            hash_seed=os.environ.get("PYTHONHASHSEED"),
        )
        for filename, (name, text) in list(process.modules.items()):
            self.keep_source(filename, name, text)
        for filename, text in sources.known().items():
            self.keep_source(filename, "", text)
        process.recorders.add(self)

    @property
    def on(self) -> bool:
        """False before its chosen steps, and once stopped."""
        return self.writer.on

    @on.setter
    def on(self, on: bool) -> None:
        self.writer.on = on

    @property
    def _units(self) -> int:
        return self.writer.messages + self._optimizer_steps

    # The log

    def _append(self, kind: int, *fields: Buffer) -> None:
        if self.on:
            try:
                self._log.append(kind, *fields)
            except (native.OverLimit, OSError) as error:
                self.stop_for(error)

    def keep(self, kind: int, *fields: Buffer) -> None:
        """Adds to the preamble, from any thread."""
        try:
            self._log.append_to_preamble(kind, *fields)
        except OSError as error:
            self.stop_for(error)

    def _note(self, **facts: Any) -> None:
        self.keep(records.MANIFEST, _json(facts))

    def charge(self, seconds: float, allowance: Allowance | None = None) -> None:
        if not (allowance or self._allowance).spend(seconds) and self._settings.mode == "auto":
            self._stop(
                f"recording took over {self._settings.time_budget:.0%} of its time (time_budget)"
            )

    def stop_for(self, error: Exception) -> None:
        if isinstance(error, native.OverLimit):
            limit = format_bytes(getattr(self._settings, str(error)))
            self._stop(f"its log outgrew {limit} ({error})")
        elif isinstance(error, OSError):
            self._stop(f"its log could not be written: {error.strerror}")
        else:
            self._stop(f"its state could not be kept: {type(error).__name__}: {error}")

    def _stop(self, reason: str, keep_log: bool = False) -> None:
        if self._stopped:
            return
        self._stopped, self.on = True, False
        last = self._log.part()
        self._skip_part()
        if not keep_log:
            for part in range(1, last + 1):
                self._log.drop_part(part)
            print(
                f"viceroy: stopped recording this actor, because {reason}. A failure will leave "
                "only a snapshot; see viceroy.replay.configure.",
                file=sys.stderr,
            )
        self._why_stopped = {"reason": reason, "step": self.progress.step, "kept": keep_log}
        self._note(stopped=self._why_stopped)

    def close(self) -> None:
        """Leaves the log as it is, for the agent."""
        self._stopped, self.on = True, False
        process.recorders.discard(self)

    def _skip_part(self) -> None:
        """A part number that is missing reads as a gap."""
        self._log.begin_part()
        self._log.begin_part()

    # What holds for the whole recording

    def keep_source(self, filename: str, module: str, text: str) -> None:
        if filename not in self._sources:
            self._sources.add(filename)
            fields = (filename, module, sources.label(filename), text)
            self.keep(records.SOURCE, *(each.encode(errors="surrogateescape") for each in fields))

    @guarded
    def keep_generator(self, name: str) -> None:
        self.keep(records.GENERATOR, name.encode(), ambient.capture([name])[name])

    def _note_packages(self) -> None:
        """If any have been imported since the last time."""
        if len(sys.modules) != self._seen_modules:
            self._seen_modules = len(sys.modules)
            self._note_software(False)

    @guarded
    def _note_software(self, in_full: bool) -> None:
        software = {"packages": process.packages(in_full), "gpu": process.gpu()}
        if software != self._software:
            self._software = software
            self._note(**software)

    # Messages

    def _begin(self, message: Message) -> None:
        """For the messages that the writer leaves to us. It counts each afterwards."""
        writer, (data, buffers) = self.writer, message.payload
        if writer.messages == 0:
            self._adopt_package_in(data)
        if not writer.in_flight:
            self._between_messages()
        if not writer.ran_last():
            self._keep_ambient()
        self._keep_message(message, (self._secrets.scrub(data), *buffers))
        attentive = self._settings.steps or self._secrets.values or writer.messages < _LOOK_EVERY
        (index, then), self._last_look = self._last_look, (writer.messages, monotonic())
        passed = writer.messages - index
        brisk = passed >= _LOOK_EVERY and self._last_look[1] - then < passed * _BRISK_SECONDS
        ahead = _LOOK_EVERY_WHEN_BRISK if brisk else _LOOK_EVERY
        writer.until_message = 0 if attentive else writer.messages + ahead
        writer.until_offset = self._retention.offset_worth_a_look()

    @guarded
    def _keep_message(self, message: Message, arguments: tuple[Buffer, ...]) -> None:
        if self.on:
            started = thread_time()
            self.writer.write(message, arguments)
            if self.writer.messages:
                self.charge(thread_time() - started, self._message_allowance)

    @guarded
    def _keep_ambient(self) -> None:
        """Another actor of this proc may have drawn from its generators."""
        if self.on:
            state = (ambient.capture(process.generators), ambient.world())
            self._append(records.AMBIENT, pickle.dumps(state, 5))

    def tap_random_operators(self, torch: Any) -> None:
        if self._settings.mode == "full" and gpu.is_present(torch):
            gpu.tap_random_operators(torch)
            self._note(random_operators=True)

    @guarded
    def _adopt_package_in(self, constructor: bytes) -> None:
        if package := owncode.installed_package_of(constructor):
            owncode.adopt_packages([package])
            self._note(own_packages=[package])

    def output(self, kind: int, value: object, *more: bytes) -> None:
        if self.on:
            try:
                summary = digest.of(value, self._secrets.scrub)
            except Exception:
                summary = ("object", type(value).__name__)
            self._append(kind, digest.encode(summary), *more)

    def fail(self, error: BaseException) -> dict[str, Any]:
        """Returns what the trace service needs to save the recording up to this moment."""
        self.writer.in_flight -= 1
        with journal_set_to(None):
            self._settle_collectives()
            self._note_software(True)
            described, digests = failure.describe(error, self._secrets)
        described |= {"step": self.progress.step, "message": self.progress.messages - 1}
        fields = (_json(described), digest.encode(digests))
        self._append(records.FAILURE, *fields)
        if not self.on:  # Only the latest snapshot is kept.
            previous = self._log.part()
            self._log.begin_part()
            self._log.drop_part(previous)
            try:
                self._log.append(records.FAILURE, *fields)
            except (native.OverLimit, OSError):
                patch = {"failure": json.loads(fields[0]), "stopped": self._why_stopped}
                return {"patch": patch, "until": [self._log.part(), 0]}
        self._retention.hold()
        return {"patch": {}, "until": [self._log.part(), self._log.offset()]}

    def resumed(self, task: int, thrown: bool) -> None:
        self._append(records.RESUME, records.RESUMPTION.pack(task, thrown, monotonic()))

    # Inputs

    def input[T](self, name: str, fetch: Callable[[], T], draws: bool = False) -> T:
        if not self.on:
            return fetch()
        current.journal = None
        before = ambient.capture(process.generators) if draws else None
        try:
            value = fetch()
        except Exception as error:
            self._keep_input(name, True, error, before)
            raise
        finally:
            current.journal = self
        if type(value) is float and before is None:
            self._append(records.INPUT, name.encode(), b"", b"", pickle.dumps(value))
        else:
            self._keep_input(name, False, value, before)
        return value

    async def awaited_input[T](self, name: str, fetch: Callable[[], Awaitable[T]]) -> T:
        try:
            value: T = await Unjournalled(fetch())
        except Exception as error:
            self._keep_input(name, True, error, None)
            raise
        self._keep_input(name, False, value, None)
        return value

    def _received(self, name: str, value: object) -> None:
        """An input that the runtime has already fetched."""
        self._keep_input(name, False, value, None)

    @guarded
    def _keep_input(self, name: str, raised: bool, value: object, before: Any) -> None:
        if not self.on:
            return
        drawn = b""
        if before is not None:
            after = ambient.capture(process.generators).items()
            drawn = pickle.dumps({key: state for key, state in after if state != before.get(key)})
        started = thread_time()
        data, buffers = values.dumps(value)
        data = self._secrets.scrub(data)
        self._append(records.INPUT, name.encode(), b"raised" * raised, drawn, data, *buffers)
        if name == hooks.TRANSFER_INPUT:
            self.charge(thread_time() - started, self._message_allowance)

    def variable(self, name: str, value: str | None, own: bool) -> str | None:
        self.writer.until_message = 0  # It may be a secret, to be taken out of messages.
        if own:
            self._received(f"os.environ[{name!r}]", self._secrets.admit(name, value))
        elif name not in self._variables and value is not None:
            self._variables.add(name)
            self.keep(records.VARIABLE, marshal.dumps((name, self._secrets.admit(name, value))))
        return value

    def reading(self, path: str) -> None:
        if self.on and files.is_the_programs(path):
            self._keep_file(os.path.abspath(path))

    @guarded
    def _keep_file(self, path: str) -> None:
        status, content = self._files.take(path)
        self._append(records.FILE, os.fsencode(path), status, self._secrets.scrub(content))

    # Collectives

    def joined(self, rendezvous: Rendezvous, error: BaseException | None) -> None:
        self._keep_input(
            "rendezvous", bool(error), error or (rendezvous.rank, rendezvous.size), None
        )

    @guarded
    def collective(self, collective: Collective) -> None:
        from viceroy.replay._inputs import training

        size = sum(tensor.nbytes for tensor in collective.outputs)
        if self._settings.mode == "auto" and size > self._settings.budget:
            raise native.OverLimit("budget")  # Before it is read, or copied off a GPU.
        if collective.on_device and sys.modules["torch"].cuda.is_current_stream_capturing():
            self._stop("a collective was captured in a CUDA graph, where it cannot be followed")
        if not self.on:
            return
        number = self.progress.collectives = self.progress.collectives + 1
        contribution = training.contribution(collective)
        if not self._had_non_finite and not all(map(digest.is_finite, contribution)):
            self._note_non_finite(collective)
        signature = training.signature(collective).encode()
        self._append(
            records.COLLECTIVE,
            b"%d" % number,
            signature,
            digest.encode(contribution),
            b"%d" % collective.sequence,
        )
        self._unfinished[number] = None
        collective.notes[Journal] = functools.partial(self._take_result, number)

    def _note_non_finite(self, collective: Collective) -> None:
        """So that the trace of a peer that got it can name this rank."""
        self._had_non_finite = True
        stack = owncode.own_frames(sys._getframe())
        where = failure.place(stack[-1]) if stack else None
        group, sequence = collective.group.name, collective.sequence
        self._note(non_finite={"group": group, "sequence": sequence, "place": where})

    @guarded
    def _take_result(self, number: int, collective: Collective, error: Exception | None) -> None:
        """On any thread."""
        outputs = [] if error or not self.on else collective.outputs
        outcome = (collective.peer, error)
        ending = values.dumps(outcome)[0] if error else pickle.dumps(outcome, 5)
        copied = None
        if collective.on_device and outputs:
            outputs = [tensor.detach().to("cpu", non_blocking=True) for tensor in outputs]
            copied = sys.modules["torch"].cuda.current_stream().record_event()

        def write() -> None:
            if copied is not None:
                copied.synchronize()
            self._append(records.RESULT, b"%d" % number, ending, *map(Bytes, outputs))
            self._unfinished.pop(number, None)

        if copied is None:
            write()
        else:  # Waiting here would stall the stream. The watchdog calls back once it is over.
            self._unfinished[number] = write
            collective.notes[Journal] = lambda *_: self._settle_collectives([number])

    @guarded
    def _settle_collectives(self, numbers: list[int] | None = None) -> None:
        for number in numbers or list(self._unfinished):
            if write := self._unfinished.get(number):
                self._unfinished[number] = None
                write()

    # Checkpoints

    @guarded
    def step(self, optimizer: Any, frame: FrameType) -> None:
        leads = self.progress.stepped(optimizer)
        self._optimizer_steps += 1
        self.writer.until_message = 0
        if self._stopped:
            return
        if self.on:
            self._append(records.STEP, digest.encode(self.progress.sample(optimizer)))
            self._note_packages()
        if self._call_start[0] != self.writer.messages:
            now = Mark(self._units, self._log.offset(), monotonic())
            self._call_start = (self.writer.messages, now)
        if leads and self.writer.in_flight == 1:
            # Between messages is the safer place, so a call must be long in itself.
            since = max(self._call_start[1], self._retention.start, key=lambda mark: mark.time)
            if self._settings.steps or self._retention.due(since, self._units):
                self._consider(since, frames.program_frames(frame))

    def _between_messages(self) -> None:
        self.progress.message_ended()
        if not self._stopped:
            self._note_packages()
            if self._settings.steps or self._retention.due(self._retention.start, self._units):
                self._checkpoint_between_messages()

    @guarded
    def _checkpoint_between_messages(self) -> None:
        self._consider(self._retention.start, [])

    def _consider(self, since: Mark, running: list[FrameType]) -> None:
        """At a place where a checkpoint could be taken."""
        window, step = self._settings.steps, self.progress.next_step
        if window and step >= window.stop + bool(running):
            self._stop(f"only steps {window.start} to {window.stop - 1} were chosen", keep_log=True)
        elif window and self._head_closed and not self.on:
            if step + (1 if running else self.progress.longest_call) > window.start:
                snapshot = self._log.part()  # Of a failure meanwhile, if there was one.
                self.on = self._checkpoint(None, running)
                self._log.drop_part(snapshot)
        elif self._settings.mode == "full" and (not window or step >= window.start - 1):
            return
        elif self.on and self._has_settled() and self._retention.due(since, self._units):
            roots = functools.partial(self._all_roots, running)
            if not window:
                self._checkpoint(roots, running)
            elif not self._head_closed and self._is_quiet():
                self._head_closed = self._retention.end_head(roots(), running)
                if self._head_closed:
                    self.on = False
                    self._skip_part()

    def _has_settled(self) -> bool:
        steps = self.progress.steps_seen
        if steps or self._settings.steps:
            return steps >= _SETTLING_STEPS or self._units >= STRETCH
        return self._units > _SETTLING_STEPS

    def _is_quiet(self) -> bool:
        self._settle_collectives()
        actor = self._roots()
        if hasattr(type(actor), "_viceroy_unsettled") and actor._viceroy_unsettled():
            return False
        # A task that has lasted since the previous try is taken to be there for good.
        lasting, self._tasks_before = self._tasks_before, set(self.progress.tasks)
        return not self._unfinished and self._tasks_before <= lasting

    def _all_roots(self, running: list[FrameType]) -> dict[str, Any]:
        modules = [name for name, _ in process.modules.values()]
        return anchors.roots_of(self._roots(), self.progress.tasks, modules, running)

    def _checkpoint(self, roots: Any, running: list[FrameType]) -> bool:
        if not self._is_quiet():
            return False
        state = (self.progress.saved(), ambient.capture(process.generators), bool(running))
        taken = self._retention.take_checkpoint(roots, running, pickle.dumps(state, 5), self._units)
        if taken:
            self._files.forget()
        return taken and not self._stopped


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")
