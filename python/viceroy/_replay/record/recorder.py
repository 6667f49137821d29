"""Writes down one actor's inputs, and digests of its outputs. It never fails the actor."""

import functools
import json
import marshal
import os
import pickle
import sys
import weakref
from collections.abc import Awaitable, Buffer, Callable
from pathlib import Path
from time import monotonic, thread_time, time
from types import FrameType
from typing import Any

import viceroy
from viceroy import _device
from viceroy._collectives import Collective, Rendezvous
from viceroy._native import trace as native
from viceroy._replay.format import digest, machine, records, values
from viceroy._replay.format.writer import encode_json
from viceroy._replay.inputs import gpu
from viceroy._replay.inputs.filesystem import absolute
from viceroy._replay.inputs.journal import (
    Failures,
    Journal,
    Keep,
    Unjournalled,
    current,
    journal_set_to,
)
from viceroy._replay.inputs.progress import Progress
from viceroy._replay.record import inputs, process
from viceroy._replay.record.checkpoints import Checkpoints
from viceroy._replay.record.deferred import Deferred
from viceroy._replay.record.files import Files
from viceroy._replay.record.keeper import Keeper
from viceroy._replay.record.late import Late
from viceroy._replay.record.non_finite import NonFinite
from viceroy._replay.record.results import Results
from viceroy._replay.record.retention import STRETCH, Retention
from viceroy._replay.settings import Settings
from viceroy._replay.state import failure, layer, own_code, process_state
from viceroy._runtime.code import sources
from viceroy._runtime.messages.wire import Message
from viceroy._secrets import Secrets
from viceroy._views import format_bytes

_LOOK_EVERY = 40  # Messages, for a checkpoint that is due.
# A look costs as much as an empty call, so messages that come this fast get fewer.
_LOOK_EVERY_WHEN_BRISK, _BRISK_SECONDS = STRETCH // 2, 0.0005
# What recording may take at a stretch, above its share. Large messages get little: they cost
# several times more to write down than to deliver.
_BURST_SECONDS = 5
_BURST_SECONDS_FOR_MESSAGES = 0.25
#: The largest model whose history is kept: its gradients at every step, and checkpoints with Adam's
#: state, then stay under 256 MiB.
_LARGEST_WEIGHTS = 12 << 20
# Copying those gradients may take a tenth of the time budget, at about 2 GB/s, after a first burst.
_BURST_BYTES, _BYTES_A_SECOND = 512 << 20, 200e6
_AS_CHEAP_AS_A_CHECKPOINT = 4 << 20  # Bytes. Without a history, each step takes one.
_SECONDS_FOR_THE_GPU = 5  # After a failure, to do what is queued.


def guarded[**P](method: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        args[0].guard(method, *args)  # type: ignore[attr-defined]

    return call


class Recorder(Journal):
    """Its methods run on the actor's thread, except where they say otherwise."""

    def __init__(self, directory: str, settings: Settings, roots: Callable[[], Any]) -> None:
        """`roots` gives the objects from which the actor's state can be reached."""
        self.settings = settings
        bounded = settings.mode == "auto"
        budget, quota = (settings.budget, settings.host_quota) if bounded else (None, None)
        host = os.path.dirname(os.path.dirname(directory))
        self._open_log = functools.partial(native.Log, directory, budget, quota, host)
        self._log = self._open_log()
        self._preamble: list[tuple[int, tuple[Buffer, ...]]] = []
        # The writer hides what it holds from the collector, so it must not hold this recorder.
        this = weakref.proxy(self)
        self.writer = native.MessageWriter(
            self._log,
            lambda message: this._begin(message),
            lambda value: this.output(records.RETURN, value),
        )
        self.progress = Progress(self.writer)
        self._retention = Retention(self._log, settings.budget, self.progress)
        self.late = Late(this, self._log, self._retention.head.__contains__)
        self.files = Files(
            settings.budget // 16 if bounded else sys.maxsize,
            lambda *file: this._write_file(*file),
            lambda size: this.defers_weights(size // 4),  # It may hold an optimizer's state too.
        )
        self.largest_weights = min(_LARGEST_WEIGHTS, settings.budget // 16)
        self.results = Results(this, self._log, settings.budget if bounded else sys.maxsize)
        self._checkpoints = Checkpoints(this, self._log, self._retention, roots)
        self.keeper = Keeper(Path(directory), settings.trace_quota)
        self.keeper.position = lambda: this._position()
        self.non_finite = NonFinite(this)
        #: The most that it pickles of one value.
        self.limit = settings.budget if bounded else sys.maxsize
        self.stopped = False
        #: For a process that may never become a rank.
        self.is_quiet = False
        self._why_stopped: dict[str, Any] | None = None
        self._allowance = native.TokenBucket(_BURST_SECONDS, settings.time_budget)
        self.seconds_spent = 0.0  # Of `_allowance`.
        self.message_allowance = native.TokenBucket(
            _BURST_SECONDS_FOR_MESSAGES, settings.time_budget
        )
        self._copies = native.TokenBucket(_BURST_BYTES, settings.time_budget * _BYTES_A_SECOND)
        self._sources: set[str] = set()
        self._variables: set[str] = set()
        self._secrets: dict[str, str] = {}
        self._seen_modules = 0
        self._software: dict[str, Any] = {}
        self._last_look = (0, 0.0)  # A message's index, and the time.
        self.note(
            viceroy=viceroy.__version__,
            mode=settings.mode,
            started=time(),
            host=os.uname().nodename,
            pid=os.getpid(),
            cwd=os.readlink("/proc/self/cwd"),
            python=machine.python(),
            cpu=machine.cpu(),
            features_off=process.features_off(),
            hash_seed=os.environ.get("PYTHONHASHSEED"),
        )
        for filename, (name, text) in list(process.modules.items()):
            self.keep_source(filename, name, text)
        for filename, text in sources.known().items():
            self.keep_source(filename, "", text)
        self._keep_secrets()
        process.recorders.add(self)
        native.watch_this_thread()

    @property
    def on(self) -> bool:
        """False before its chosen steps, and once stopped."""
        return self.writer.on

    @on.setter
    def on(self, on: bool) -> None:
        self.writer.on = on

    @property
    def deferred(self) -> Deferred | None:
        """None while it keeps a history."""
        return self.keeper.deferred

    def _position(self) -> object:
        return (self._log.part(), self._log.offset()) if self.on and self.writer.in_flight else None

    # The log

    def guard(self, work: Callable[..., object], *args: Any) -> None:
        """For what does more than append: its time counts against the budget, its own reads of
        clocks and files are no inputs, and its failure stops the recording. On any thread."""
        if native.has_opened_files():
            self.keep_opened_files()
        journal, current.journal = current.journal, None
        started = thread_time()
        try:
            work(*args)
        except Exception as error:
            self.stop_for(error)
        finally:
            current.journal = journal
        self.charge(thread_time() - started)

    def append(self, kind: int, *fields: Buffer) -> None:
        if native.has_opened_files():
            self.keep_opened_files()
        if self.on:
            try:
                self._log.append(kind, *fields)
            except (native.OverLimit, OSError) as error:
                self.stop_for(error)

    def tell_wanted(self) -> None:
        if self.deferred is not None and (wanted := self.deferred.take_wanted()):
            self.append(records.WANTED, *wanted)

    def keep(self, kind: int, *fields: Buffer) -> None:
        """Adds to the preamble, from any thread."""
        self._preamble.append((kind, fields))
        try:
            self._log.append_to_preamble(kind, *fields)
        except OSError as error:
            self.stop_for(error)

    def note(self, **facts: Any) -> None:
        self.keep(records.MANIFEST, encode_json(facts))

    def charge(self, seconds: float, allowance: native.TokenBucket | None = None) -> None:
        if allowance is None:
            self.seconds_spent += seconds
        if (allowance or self._allowance).spend(seconds) or self.settings.mode != "auto":
            return
        if self.deferred is None and allowance is None and self.progress.steps_seen:
            self.defer_large_values()
        else:
            self.stop(
                f"recording took over {self.settings.time_budget:.0%} of its time (time_budget)"
            )

    def defer_large_values(self) -> None:
        """From now on it keeps the latest step, and no history."""
        if self.deferred is None and self.settings.mode == "auto" and not self.stopped:
            self.keeper.deferred = Deferred(self.settings.budget // 32, self.late)
            self.keeper.deferred.updates = self._checkpoints.updates
            self.writer.until_message = 0
            self._allowance.fill()
            self.note(kind="step")

    def defers_weights(self, size: int) -> bool:
        if is_large := size > self.largest_weights:
            self.defer_large_values()
        return is_large and self.deferred is not None

    def stop_for(self, error: Exception) -> None:
        if isinstance(error, RuntimeError) and _device.is_assert(str(error)):
            return  # The program is about to meet it too, and then needs the log.
        if isinstance(error, values.TooLarge):
            error = native.OverLimit("budget")
        if isinstance(error, native.OverLimit):
            limit = format_bytes(getattr(self.settings, str(error)))
            self.stop(f"its log outgrew {limit} ({error})")
        elif isinstance(error, OSError):
            self.stop(f"its log could not be written: {error.strerror}")
        else:
            self.stop(f"its state could not be kept: {type(error).__name__}: {error}")

    def stop(self, reason: str, keep_log: bool = False) -> None:
        if self.stopped:
            return
        if keep_log:
            self.late.settle(_SECONDS_FOR_THE_GPU)
        self.stopped, self.on = True, False
        if self.deferred is not None:
            self.deferred.begin_step()
        last = self._log.part()
        self.skip_part()
        if not keep_log:
            for part in range(1, last + 1):
                self._log.drop_part(part)
        if not keep_log and not self.is_quiet:
            print(
                f"viceroy: stopped recording this actor, because {reason}. A failure will leave "
                "only its layer or a snapshot; see viceroy.replay.configure.",
                file=sys.stderr,
            )
        self._why_stopped = {"reason": reason, "step": self.progress.step, "kept": keep_log}
        self.note(stopped=self._why_stopped)

    def begin_again(self) -> None:
        """From any thread, once its folder has been removed. The head has gone with it, so all that
        a failure can still leave is its layer or a snapshot."""
        self.stop("a cleaner removed its log")
        self._log.close()
        self._log, preamble, self._preamble = self._open_log(), self._preamble, []
        for kind, fields in preamble:
            self.keep(kind, *fields)

    def close(self) -> None:
        """Leaves the log as it is, for the agent."""
        self.stopped, self.on = True, False
        process.recorders.discard(self)
        self._log.close()
        self.keeper.end()

    def skip_part(self) -> None:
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
        self.keep(records.GENERATOR, name.encode(), process_state.capture([name])[name])

    def _keep_secrets(self) -> None:
        """Those of this process, for whoever saves the trace to take out of it."""
        if (found := Secrets.of_this_process().found) != self._secrets:
            self._secrets = found
            self.keep(records.SECRET, marshal.dumps(list(found.items())))

    def note_packages(self) -> None:
        """If any have been imported since the last time."""
        if len(sys.modules) != self._seen_modules:
            self._seen_modules = len(sys.modules)
            self.note_software(False)

    @guarded
    def note_software(self, in_full: bool) -> None:
        software = process.software(in_full)
        if software != self._software:
            self._software = software
            self.note(**software)

    # Messages

    def _begin(self, message: Message) -> None:
        """For the messages that the writer leaves to us. It counts each afterwards."""
        writer, (data, buffers) = self.writer, message.payload
        if writer.messages == 0:
            self._adopt_package_in(data)
        if not writer.in_flight:
            self.progress.message_ended()
            if not self.stopped:
                self.note_packages()
                self._checkpoints.between_messages()
        if not writer.ran_last():
            self._keep_ambient()
        self._keep_message(message, (data, *buffers))
        attentive = self.settings.steps or self.deferred is not None
        attentive = attentive or writer.messages < _LOOK_EVERY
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
                self.charge(thread_time() - started, self.message_allowance)

    @guarded
    def _keep_ambient(self) -> None:
        """Another actor of this proc may have drawn from its generators."""
        if self.on:
            state = (process_state.capture(process.generators), process_state.world())
            self.append(records.AMBIENT, pickle.dumps(state, 5))

    def tap_random_operators(self, torch: Any) -> None:
        if gpu.is_present(torch):
            gpu.tap_random_operators(torch)
            self.note(random_operators=True)

    @guarded
    def _adopt_package_in(self, constructor: bytes) -> None:
        if package := own_code.installed_package_of(constructor):
            own_code.adopt_packages([package])
            self.note(own_packages=[package])

    def output(self, kind: int, value: object, *more: bytes) -> None:
        if self.on:
            try:
                summary = digest.of(value)
            except Exception:
                summary = ("object", type(value).__name__)
            self.append(kind, digest.encode(summary), *more)

    def fail(self, error: BaseException) -> dict[str, Any]:
        """Returns what the trace service needs to save the recording up to this moment."""
        self.writer.in_flight -= 1
        self.keep_opened_files()
        with journal_set_to(None):
            self.guard(self.late.settle, _SECONDS_FOR_THE_GPU)
            self.note_software(True)
            self._keep_secrets()
            described, digests = failure.describe(error)
            moment = self._write_failure(described, digests)
            if self.deferred is not None or not self.on:
                moment["kept"] = f"{self.progress.messages} {moment['until']}"
                self.keeper.failed(moment["kept"], self._layer_of(error))
        recent = self.results.non_finite
        if recent and recent["step"] >= self.progress.step - 1:
            moment["non_finite"] = recent
        return moment | {"reductions": self.results.reductions()}

    def _layer_of(self, error: BaseException) -> layer.Layer | layer.NoLayer:
        try:
            return layer.find(error, process.generators)
        except Exception as why:
            return layer.NoLayer(str(why))  # A new one, which has no frames to keep alive.

    def _write_failure(self, described: dict[str, Any], digests: Any) -> dict[str, Any]:
        described |= {"step": self.progress.step, "message": self.progress.messages - 1}
        fields = (encode_json(described), digest.encode(digests), records.THOROUGH)
        self.append(records.FAILURE, *fields)
        if not self.on:  # Only the latest snapshot is kept.
            previous = self._log.part()
            self._log.begin_part()
            self._log.drop_part(previous)
            try:
                self._log.append(records.FAILURE, fields[0], digest.encode([]))
            except (native.OverLimit, OSError):
                patch = {"failure": json.loads(fields[0]), "stopped": self._why_stopped}
                return {"patch": patch, "until": [self._log.part(), 0]}
        self._retention.hold()
        return {"patch": {}, "until": [self._log.part(), self._log.offset()]}

    def resumed(self, task: int, thrown: bool) -> None:
        self.append(records.RESUME, records.RESUMPTION.pack(task, thrown, monotonic()))

    # Inputs

    def input[T](self, name: str, fetch: Callable[[], T], draws: bool = False) -> T:
        return inputs.fetch(self, records.INPUT, name, fetch, None, draws)

    def look_up[T](
        self, name: str, fetch: Callable[[], T], keep: Keep | None = None, draws: bool = True
    ) -> T:
        return inputs.fetch(self, records.LOOKUP, name, fetch, keep, draws)

    def attempt[T](self, name: str, act: Callable[[], T], failures: Failures) -> T:
        try:
            return act()
        except failures as error:
            inputs.keep(self, records.LOOKUP, name, error, raised=True)
            raise

    async def awaited_input[T](self, name: str, fetch: Callable[[], Awaitable[T]]) -> T:
        try:
            value: T = await Unjournalled(fetch())
        except Exception as error:
            inputs.keep(self, records.INPUT, name, error, raised=True)
            raise
        inputs.keep(self, records.INPUT, name, value)
        return value

    def variable(self, name: str, value: str | None, own: bool) -> str | None:
        if own:
            inputs.keep(self, records.INPUT, f"os.environ[{name!r}]", value)
        elif name not in self._variables:
            self._variables.add(name)
            self.keep(records.VARIABLE, marshal.dumps((name, value)))
        return value

    def copying_environment(self) -> None:
        """A copy is as often made for a subprocess, so only the variables that the program's source
        mentions are recorded."""

        def mentioned() -> dict[str, str | None]:
            text = "".join(
                [*sources.known().values(), *(each for _, each in process.modules.values())]
            )
            named = [name for name in os.environ if f'"{name}"' in text or f"'{name}'" in text]
            return {name: os.environ[name] for name in named}

        self.look_up("os.environ", mentioned, draws=False)

    # Files

    def reading(self, path: str, mapped: bool = False) -> None:
        if self.on:
            self.guard(lambda: self.files.read(absolute(path), mapped))

    def looking(self, path: str, listing: bool) -> None:
        if self.on and not own_code.is_library_path(path):
            self.guard(lambda: self.files.look(absolute(path), listing))

    def keep_opened_files(self) -> None:
        """Those of native code, which could not be stopped to copy them."""
        for path in dict.fromkeys(native.take_opened_files()):
            self.reading(os.fsdecode(path))

    def _write_file(self, path: str, status: bytes, content: bytes) -> None:
        self.append(records.FILE, os.fsencode(path), status, content)

    # Collectives

    def joined(self, rendezvous: Rendezvous, error: BaseException | None) -> None:
        outcome = error or (rendezvous.rank, rendezvous.size)
        inputs.keep(self, records.INPUT, "rendezvous", outcome, raised=bool(error))

    def collective(self, collective: Collective) -> None:
        if collective.on_device or (collective.inputs and collective.inputs[0].is_cuda):
            self._collective_on_gpu(collective)
        else:
            self.results.writer.issued(self, collective)

    @guarded
    def _collective_on_gpu(self, collective: Collective) -> None:
        if collective.on_device and _device.is_capturing():
            self.stop("a collective was captured in a CUDA graph, where it cannot be followed")
        if self.on:
            self.results.issued_on_gpu(self, collective)

    # Steps

    def updating(self, optimizer: Any) -> None:
        if self.on:
            self.guard(self.non_finite.before_update, optimizer)
        if self.deferred is not None:
            with journal_set_to(None):
                self.keeper.before_update()

    @guarded
    def prepare_for_saving(self) -> None:
        self.late.settle(_SECONDS_FOR_THE_GPU)
        self.note_software(True)

    @guarded
    def step(self, optimizer: Any, frame: FrameType) -> None:
        self.writer.until_message = 0
        moved = self.results.stepped()
        if moved > _AS_CHEAP_AS_A_CHECKPOINT and not self._copies.spend(moved):
            self.defer_large_values()
        try:
            self._checkpoints.stepped(optimizer, frame)
        finally:
            self.keeper.after_update()
