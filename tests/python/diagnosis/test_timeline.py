import itertools
import json
import time

import pytest
import torch
import torch.distributed as dist

from viceroy import debug


@pytest.mark.also_on_fake_gpu
def test_calls_and_collectives_are_saved_as_trace_events(world, tmp_path):
    def program(rank):
        time.sleep(0.3 * rank)
        for work in [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(2)]:
            work.wait()
        dist.send(torch.ones(1), 1, tag=7) if rank == 0 else dist.recv(torch.ones(1), 0, tag=7)

    ranks = world(2)
    ranks.run.call(program).get()
    timeline = debug.timeline(ranks, tmp_path / "timeline.json")
    assert "2 procs" in str(timeline)
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]

    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert [name.partition(" (")[0] for name in names.values()] == ["rank 0", "rank 1"]
    spans = [event for event in events if event["ph"] == "X" and event["pid"] == min(names)]
    call, first, second, send = (s for s in spans if s["name"] in ("run", "all_reduce", "send"))
    assert call["ts"] <= first["ts"] and send["ts"] + send["dur"] <= call["ts"] + call["dur"]
    assert (first["args"]["sequence"], second["args"]["sequence"]) == (1, 2)
    assert first["args"]["tensors"] == "float32[4]"
    assert "test_timeline.py:" in first["args"]["site"]
    assert (send["args"]["peer"], send["args"]["tag"]) == (1, 7)
    for one, other in itertools.combinations(spans, 2):
        assert one["tid"] != other["tid"] or one["ts"] + one["dur"] <= other["ts"]
