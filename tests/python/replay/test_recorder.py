"""The recorder by itself, on a clock that the test moves."""

import contextlib
import sys
import weakref
from unittest import mock

import pytest

from viceroy._runtime import hooks
from viceroy.replay._inputs.journal import journal_set_to
from viceroy.replay._record import process, recorder
from viceroy.replay.settings import Settings


@pytest.mark.parametrize("name", ["DataLoader batch", hooks.REPLICAS_INPUT])
def test_the_time_to_write_an_input_down_counts_once(tmp_path, monkeypatch, name):
    spent = []

    class Slow:
        def __reduce__(self):
            spent.append(3)  # Of the 5 s that recording may run ahead.
            return int, ()

    monkeypatch.setattr(recorder, "thread_time", lambda: sum(spent))
    folder = str(tmp_path / "proc" / "log")
    journal = recorder.Recorder(folder, Settings(time_budget=1e-6), {}, lambda: None)
    with contextlib.closing(journal), journal_set_to(journal):
        journal.on = True
        journal.input(name, Slow)
        assert journal.on
        journal.input(name, Slow)
        assert not journal.on


def test_a_source_is_kept_while_other_actors_start(monkeypatch):
    first, others = mock.Mock(), []
    monkeypatch.setattr(process, "recorders", weakref.WeakSet([first]))

    def start_another(frame, event, argument):  # At each line, as another thread could.
        if len(others) < 50:
            others.append(mock.Mock())
            process.recorders.add(others[-1])
        return start_another

    sys.settrace(start_another)
    try:
        process._keep("cell.py", "", "x = 1")
    finally:
        sys.settrace(None)
    first.keep_source.assert_called_once_with("cell.py", "", "x = 1")
