"""Transfers in diagnosis and the timeline."""

import signal
import time

from viceroy import debug


def pull(worker, buffer):
    buffer.read_into(bytearray(buffer.size()), timeout=200).get()


def test_a_frozen_owner_is_blamed_for_a_transfer_in_flight(remote, host_memory):
    owner, reader = remote("owner"), remote("reader")
    buffer = owner(host_memory.lend, 2048)
    reader(pull, buffer)
    owner.signal(signal.SIGSTOP)
    try:
        pending = reader.start(pull, buffer)
        deadline = time.monotonic() + 60
        while "RDMA" not in str(report := debug.diagnose(reader.actor)):
            assert time.monotonic() < deadline, report
        events = debug.timeline(reader.actor).events
    finally:
        owner.signal(signal.SIGCONT)
    pending.get(60)

    (finding,) = report.findings
    assert (finding.kind, finding.mesh, finding.ranks) == ("frozen", "owner", [0])
    assert "in an RDMA read of 2.0 KiB from owner rank 0 at " in finding.message
    assert "(`buffer.read_into(" in finding.message
    states = [event["args"]["state"] for event in events if event.get("cat") == "transfers"]
    assert states == ["finished", "unfinished"]
    assert debug.diagnose(reader.actor).findings == []


def test_the_timeline_shows_each_transfer_within_its_call(remote, host_memory):
    def use(worker, buffer):
        buffer.write_from(b"abc").get()
        buffer.drop().get()
        buffer.read_into(bytearray(16)).exception()

    reader = remote("reader")
    reader(use, remote("owner")(host_memory.lend, 16))
    timeline = debug.timeline(reader.actor)
    assert "with 3 RDMA transfers" in str(timeline)
    (call,) = (event for event in timeline.events if event["name"] == "run")
    spans = [event for event in timeline.events if event.get("cat") == "transfers"]
    assert [(span["name"], span["args"]["bytes"], span["args"]["state"]) for span in spans] == [
        ("write", "3 B to owner rank 0", "finished"),
        ("drop", "a buffer of owner rank 0", "finished"),
        ("read", "16 B from owner rank 0", "failed"),
    ]
    assert all("test_debugger.py:" in span["args"]["site"] for span in spans)
    assert call["ts"] <= spans[0]["ts"] <= spans[2]["ts"] <= call["ts"] + call["dur"]


def test_an_owner_that_is_paused_still_serves(remote, host_memory):
    def stop_here(worker):
        breakpoint()

    owner, target = remote("owner"), bytearray(16)
    buffer = owner(host_memory.lend, 16)
    pending = owner.start(stop_here)
    stopped = debug.wait(count=1, timeout=60)
    buffer.read_into(target).get()
    stopped.resume()
    pending.get(60)
    assert target == host_memory.noise(16)
