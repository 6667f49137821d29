"""`viceroy ps` when the controller cannot say which actors are stopped."""

import threading

import pytest

from viceroy._commands import actor_table
from viceroy._debugger.session import server


def test_a_silent_controller_leaves_the_table_incomplete(procs, monkeypatch):
    procs.initialized.get(60)
    listed = threading.Event()
    monkeypatch.setattr(actor_table, "_CONTROLLER_TIMEOUT", 0.01)
    monkeypatch.setattr(server.get(), "stops", lambda: listed.wait(60))
    try:
        assert "The controller does not answer" in str(actor_table.actors())
    finally:
        listed.set()


def test_a_controllers_failure_is_raised(procs, monkeypatch):
    def fail():
        raise ConnectionError("it has gone")

    monkeypatch.setattr(actor_table, "_CONTROLLER_TIMEOUT", 60)
    monkeypatch.setattr(server.get(), "stops", fail)
    with pytest.raises(ConnectionError, match="it has gone"):
        actor_table.actors()
