"""Diagnosis's hooks in the runtime. The heavy parts are imported only when something goes wrong."""

import importlib
import os
import re
import signal
import sys
import threading
from types import ModuleType
from typing import TYPE_CHECKING, Any

from viceroy import _collectives
from viceroy._native import ledger as native
from viceroy._runtime.core import connection, hooks
from viceroy.diagnosis import _crash
from viceroy.diagnosis._ledger_files import LedgerFiles

if TYPE_CHECKING:
    from viceroy.diagnosis._ledger import Ledger

_PEER_IS_GONE = r"(?s)gloo.*(Connection (closed|reset)|Broken pipe)|pair closure|ncclRemoteError"

_files: LedgerFiles | None = None
_crash_file = -1
ledger: "Ledger | None" = None  # In a proc that has imported torch.


def _alerts() -> ModuleType:
    return importlib.import_module("viceroy.diagnosis._alerts")


def start_controller() -> None:
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_termination)
        os.register_at_fork(after_in_child=_restore_termination)


def terminating() -> None:
    if connection.active() and _alerts().is_unattended():
        _alerts().save_before_termination()


def _on_termination(number: int, _: object) -> None:
    _restore_termination()
    try:
        hooks.run("terminating")
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _restore_termination() -> None:
    if signal.getsignal(signal.SIGTERM) is _on_termination:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def before_fork() -> None:
    if "viceroy._collectives.groups" in sys.modules:
        importlib.import_module("viceroy.diagnosis._ledger")


def start_proc() -> None:
    global _files, _crash_file
    directory = connection.current().proc_directory
    _files = files = LedgerFiles(directory)
    _crash_file = _crash.prepare(directory)

    def keep_ledger(_: object) -> None:
        global ledger
        if _collectives.are_visible():
            from viceroy.diagnosis._ledger import Ledger

            ledger = Ledger(files, _before_timeout)
            _collectives.subscribe(ledger)

    hooks.when_imported("torch", keep_ledger)
    os.register_at_fork(after_in_child=_leave_ledger)


def folder_restored() -> None:
    if _files is not None:
        _crash.restore(connection.current().proc_directory, _crash_file)
        _files.restore()


def finalizing() -> None:
    _leave_ledger()


def _leave_ledger() -> None:
    if ledger:
        _collectives.unsubscribe(ledger)
        ledger.leave()


def _before_timeout(what: str, timeout: float) -> None:
    hooks.guarded(_alerts().ask_for_report, what, timeout)


def _is_secondary(error: BaseException, communication_failed: bool) -> bool:
    """DDP hears of a failed collective before the ledger does, so the text counts too."""
    if not isinstance(error, RuntimeError):
        error = error.__cause__ or error
    text = " ".join(part for part in error.args if isinstance(part, str))
    of_a_peer = communication_failed or re.search(_PEER_IS_GONE, text) is not None
    return isinstance(error, RuntimeError) and of_a_peer


class _Observer(hooks.ActorObserver):
    def __init__(self, calls: native.Ring | None) -> None:
        self._calls = calls
        self._running: dict[int, tuple[int, int]] = {}  # Its entry, and failures before it.

    def message_started(self, message: hooks.Message) -> None:
        entry = self._calls.begin(message.method) if self._calls else 0
        self._running[message.serial] = (entry, ledger.failures if ledger else 0)

    def message_finished(self, message: hooks.Message, reply: object, value: object) -> None:
        entry, _ = self._running.pop(message.serial, (0, 0))
        if self._calls and entry:
            self._calls.set_state(entry, native.FINISHED)

    def message_failed(
        self, message: hooks.Message, error: BaseException, notes: dict[str, Any]
    ) -> None:
        from viceroy.diagnosis import _gpu

        entry, failures_before = self._running.pop(message.serial, (0, 0))
        if self._calls and entry:
            self._calls.set_state(entry, native.FAILED)
        if ledger:
            ledger.note_failure(error)
            notes["diagnosis"] = {
                "communicates": ledger.started,
                "secondary": _is_secondary(error, ledger.failures > failures_before),
                "advice": _gpu.advice_on(error),
            }


def observe(instance: object, settings: object) -> hooks.ActorObserver | None:
    if _files is None:  # An actor in the controller's own process.
        return None
    native.reserve_signal_stack()
    return _Observer(_files.ring("calls"))


def transfer(kind: str, what: str, owner: tuple[int, int]) -> hooks.TransferFollower | None:
    if _files is None:
        return None
    from viceroy.diagnosis import _transfers

    return _transfers.follow(_files, kind, what, owner)


def explain(error: Any, call: hooks.CallInfo) -> None:
    if any(failure.dead or "diagnosis" in failure.notes for failure in call.failures.values()):
        from viceroy.diagnosis import _blame

        _blame.explain(error, call)


def waiting(call: hooks.CallInfo, seconds: float) -> None:
    if _files is None:  # Only the controller speaks up.
        _alerts().watch(call, seconds)


def waited(call: hooks.CallInfo) -> None:
    if _files is None:
        _alerts().stop_watching(call)


def interrupted(call: hooks.CallInfo) -> None:
    if _files is None:
        _alerts().show_at_interrupt(call)
