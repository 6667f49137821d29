"""Joins the recorder to the runtime: it follows each actor, and failures get their traces."""

import functools
import importlib
import json
import shutil
import sys
from typing import Any

from viceroy._runtime import connection, hooks, wire
from viceroy._runtime.errors import ActorError, SupervisionError
from viceroy._runtime.instance import Description, Instance
from viceroy._runtime.targets import Target
from viceroy._runtime.wire import Message, Payload
from viceroy.debug import engine
from viceroy.replay import settings as settings_
from viceroy.replay._format import records
from viceroy.replay._inputs import taps, tasks
from viceroy.replay._inputs.journal import current, journal_set_to
from viceroy.replay._inputs.peers import TappedLink
from viceroy.replay._record import process, saving
from viceroy.replay._record.recorder import Recorder


def before_fork() -> None:
    process.cpu()
    if "torch" in sys.modules:
        importlib.import_module("viceroy.replay._inputs.training")


def start_proc() -> None:
    process.watch()


def settings(mesh: Target) -> settings_.Settings | None:
    return None if mesh.class_name == "ReplayedRank" else settings_.current()


def _described(actor: Description) -> dict[str, Any]:
    return {
        "mesh": actor.mesh.to_wire(),
        "procs": actor.procs.to_wire(),
        "proc_rank": actor.proc_rank,
        "is_async": actor.is_async,
        "creator": actor.creator and _described(actor.creator),
    }


class _Observer(hooks.ActorObserver):
    def __init__(self, instance: Instance, chosen: settings_.Settings) -> None:
        self._instance = instance
        self._directory = connection.current().proc_directory / f"recording-{instance.mesh.id}"
        shutil.rmtree(self._directory, ignore_errors=True)  # That of a rank which was respawned.
        about = {"name": instance.name, "class": instance.class_name, "rank": instance.rank.rank}
        recorder = Recorder(str(self._directory), chosen, about, lambda: instance.actor)
        recorder.keep(records.ACTOR, json.dumps(_described(instance.description)).encode())
        assert instance.loop is not None
        tasks.note_order(instance.loop, recorder.progress, recorder.resumed)
        hooks.when_imported("torch", recorder.tap_random_operators)
        instance.link = TappedLink()
        current.journal = self._recorder = recorder

    # The runtime calls the writer's own methods, with no Python frame between.
    message_started: Any = property(lambda self: self._recorder.writer.started)
    message_finished: Any = property(lambda self: self._recorder.writer.finished)

    def message_failed(self, message: Message, error: BaseException, notes: dict[str, Any]) -> None:
        notes["replay"] = self._recorder.fail(error)
        if not (message.kind == wire.CALL and message.port and isinstance(error, Exception)):
            self._recorder.close()  # The actor ends here, and its `__cleanup__` is not replayed.

    def sent(self, to: str, payload: Payload, value: Any) -> None:
        if current.journal is self._recorder:
            self._recorder.output(records.SEND, value, to.encode())

    def ended(self) -> None:
        self._recorder.close()
        runner = self._instance.runner
        if runner and runner.ending and runner.ending[0] == wire.STOPPED:
            shutil.rmtree(self._directory, ignore_errors=True)


@functools.cache
def _install() -> None:
    taps.install()
    # What the user evaluates at a breakpoint is no part of the actor's run.
    engine.current().around_stops.append(lambda: journal_set_to(None))


def observe(instance: Instance, chosen: settings_.Settings | None) -> hooks.ActorObserver | None:
    # The controller's hash seed is unknown, and its functions are not ours to replace.
    if chosen is None or chosen.mode == "off" or connection.current().role != "proc":
        return None
    settings_.inherit(chosen)
    _install()
    try:
        return _Observer(instance, chosen.for_rank(instance.rank.rank))
    except OSError as error:
        print(f"viceroy: this actor is not recorded: {error.strerror}", file=sys.stderr)
        return None


def explain(error: ActorError | SupervisionError, call: hooks.CallInfo) -> None:
    if call.target.kind != "actors" or not error.ranks:
        return
    rank = error.ranks[0]
    failure = call.failures.get(rank)
    if failure is not None and not failure.dead and "replay" not in failure.notes:
        return  # It was stopped, or is not recorded.
    moment = failure.notes.get("replay") if failure else None
    try:
        error.trace = saving.save_failure(call.target, rank, moment)
    except (OSError, RuntimeError) as trouble:
        error.add_note(f"The trace of rank {rank} could not be saved: {trouble}")
    if error.trace:
        error.add_note(f"To run rank {rank} again by itself: viceroy replay {error.trace}")
