import asyncio
import ctypes
import json
import multiprocessing
import os
import runpy
import signal
import sys
import threading
import time

import pytest

from viceroy import debug
from viceroy._runtime.core import connection
from viceroy.actor import Actor, current_rank, endpoint


def block():
    threading.Event().wait()


def load_batch():
    block()


def spin_in_c():
    sum(range(10**18))


def recurse(depth):
    return recurse(depth - 1) if depth else block()


class Worker(Actor):
    @endpoint
    def pid(self):
        return os.getpid()

    @endpoint
    def run(self, usual, odd=None, odd_rank=1):
        rank, rate = current_rank().rank, 0.5
        (odd if odd and rank == odd_rank else usual)()
        return rate


class Server(Actor):
    @endpoint
    async def listen(self):
        self.task = asyncio.create_task(self.heartbeat())

    async def heartbeat(self):
        await asyncio.sleep(999)

    @endpoint
    async def serve(self):
        await self.request()

    async def request(self):
        await asyncio.Event().wait()


@pytest.fixture
def workers(spawn_procs, faults):
    return spawn_procs(4).spawn("workers", Worker)


def names(group):
    return [frame.function for frame in group.frames]


def blocked(report):
    """How many ranks have got as far as they will."""
    return sum(len(g.ranks) for g in report.groups if names(g)[-1:] == ["Condition.wait"])


@pytest.fixture
def settled(until):
    return lambda target, ranks, **options: until(
        lambda: debug.stacks(target, **options), lambda report: blocked(report) == ranks
    )


def test_the_odd_rank_comes_first(workers, settled):
    workers.run.broadcast(block, load_batch)
    report = settled(workers, 4)
    odd, rest = report.groups
    assert (odd.mesh, odd.ranks, rest.ranks) == ("workers", [1], [0, 2, 3])
    assert names(odd) == ["Worker.run", "load_batch", "block", "Event.wait", "Condition.wait"]
    frame = odd.frames[1]
    assert (frame.file, frame.source) == (__file__, "block()")
    assert frame.line == load_batch.__code__.co_firstlineno + 1
    assert report.others == [] and report.notes == []
    assert str(report).count("Worker.run") == 1, "frames that all share are written once"
    assert json.loads(json.dumps(report.to_json()))["groups"][0]["ranks"] == [1]

    assert [g.ranks for g in debug.stacks(workers.slice(gpus=slice(1, 3))).groups] == [[1], [2]]
    assert [g.ranks for g in debug.stacks("workers 2,3").groups] == [[2, 3]]
    unfolded = debug.stacks(workers, fold=False)
    assert names(unfolded.groups[0])[0] == "Thread._bootstrap"
    assert "MainThread" in [group.name for group in unfolded.others]


def test_locals_are_given_by_rank(workers, settled):
    workers.run.broadcast(block)
    report = settled(workers, 4, locals=True)
    (group,) = report.groups
    assert group.frames[0].locals["rank"] == {0: "0", 1: "1", 2: "2", 3: "3"}
    assert "rate = 0.5\n" in str(report) and "self = <Worker>\n" in str(report)


def test_with_no_target_a_rank_that_left_stands_out_from_idle_procs(spawn_procs, settled):
    procs = spawn_procs(6)
    procs.spawn("bystanders", Worker).pid.call().get()
    trainers = procs.slice(gpus=slice(2, 6)).spawn("trainers", Worker)
    trainers.run.broadcast(block, os.getpid, 2)
    trainers.slice(gpus=2).pid.call_one().get()
    report = settled(None, 3)
    assert [(g.mesh, g.ranks) for g in report.groups] == [
        ("trainers", [2]),
        ("trainers", [0, 1, 3]),
    ]
    assert "rank 2: idle" in str(report)
    assert report.notes[0].startswith("Idle: ") and report.notes[0].endswith(" ranks 0,1.")


def test_each_state(workers, until):
    pids = list(workers.pid.call().get().values())
    workers.run.broadcast(block, spin_in_c)
    until(lambda: debug.stacks(workers), lambda report: blocked(report) == 3)
    os.kill(pids[2], signal.SIGSTOP)
    os.kill(pids[3], signal.SIGKILL)
    expected = [([1], "holding the GIL"), ([2], "stopped"), ([3], "dead"), ([0], "waiting")]
    try:
        report = until(
            lambda: debug.stacks(workers),
            lambda report: [(g.ranks, g.state) for g in report.groups] == expected and report.notes,
        )
        native = debug.stacks(workers, native=True)
    finally:
        os.kill(pids[1], signal.SIGKILL)
        os.kill(pids[2], signal.SIGCONT)
    assert names(report.groups[0]) == ["Worker.run", "spin_in_c"]
    assert names(report.groups[1]) == names(report.groups[3])
    assert report.notes == ["workers rank 3: ended by signal 9 (Killed)."]
    spinner = native.groups[0].frames
    assert spinner[1].function == "spin_in_c"
    assert any(frame.native and "builtin_sum" in frame.function for frame in spinner[2:])


def test_a_helper_thread_that_keeps_the_gil_leads(workers, until):
    def start_helper():
        threading.Thread(target=keep_gil, daemon=True).start()

    def keep_gil():
        ctypes.PyDLL(None).pause()

    pid = workers.slice(gpus=1).pid.call_one().get()
    workers.run.broadcast(os.getpid, start_helper)
    report = until(lambda: debug.stacks(workers), lambda r: r.groups[0].state == "holding the GIL")
    os.kill(pid, signal.SIGKILL)
    assert report.groups[0].ranks == [1] and names(report.groups[0])[0].endswith("keep_gil")


def test_threads_and_children_are_listed_and_split_no_group(workers, until):
    def with_helpers():
        multiprocessing.get_context("fork").Process(target=load_batch, daemon=True).start()
        for _ in range(3):
            threading.Thread(target=block, daemon=True).start()

    workers.run.call(os.getpid, with_helpers).get()
    workers.run.broadcast(block)
    report = until(
        lambda: debug.stacks(workers),
        lambda report: (
            blocked(report) == 4
            and sum(g.count for g in report.others if names(g)[-1:] == ["Condition.wait"]) == 4
        ),
    )
    assert len(report.groups) == 1
    assert {(g.kind, *g.ranks, g.count, names(g)[0]) for g in report.others} == {
        ("thread", 1, 3, "block"),
        ("child", 1, 1, "load_batch"),
    }


def test_an_awaiting_endpoint_leads_and_a_background_task_does_not(spawn_procs, until):
    servers = spawn_procs(3).spawn("servers", Server)
    servers.listen.call().get()
    servers.slice(gpus=2).serve.broadcast()
    expected = [([2], ["Server.serve", "Server.request", "Event.wait"]), ([0, 1], [])]
    report = until(
        lambda: debug.stacks(servers),
        lambda report: [(g.ranks, names(g)) for g in report.groups] == expected,
    )
    assert [(g.kind, g.ranks, names(g)) for g in report.others] == [
        ("task", [0, 1, 2], ["Server.heartbeat", "sleep"])
    ]


def test_deep_recursion_is_whole_and_short_to_read(workers, settled):
    def deep():
        sys.setrecursionlimit(20_000)
        recurse(9_999)

    workers.run.broadcast(block, deep)
    report = settled(workers, 4, locals=True)
    assert names(report.groups[0]).count("recurse") == 10_000
    assert "comes 10,000 times" in str(report) and len(str(report)) < 5_000
    assert len(report._repr_html_()) < 30_000 and json.dumps(report.to_json())


def test_source_that_is_gone_or_changed_is_not_shown(workers, settled, tmp_path):
    gone, changed = tmp_path / "données.py", tmp_path / "<b>.py"
    workers.pid.call().get()
    for path in (gone, changed):
        path.write_text("import threading\ndef 訓練():\n    threading.Event().wait()\n訓練()\n")
    workers.run.broadcast(lambda: runpy.run_path(str(gone)), lambda: runpy.run_path(str(changed)))
    settled(workers, 4)
    gone.unlink()
    changed.write_text("a\nb\nc\nd\n")
    os.utime(changed, (time.time() + 5,) * 2)
    report = debug.stacks(workers)
    assert [
        (f.function, f.file, f.line, f.source) for f in (g.frames[-3] for g in report.groups)
    ] == [
        ("訓練", str(changed), 3, ""),
        ("訓練", str(gone), 3, ""),
    ]
    assert "<b>.py" not in report._repr_html_() and "&lt;b&gt;.py" in report._repr_html_()


def test_stacks_are_read_after_the_working_folder_is_deleted(
    workers, settled, tmp_path, monkeypatch
):
    workers.run.broadcast(block)
    settled(workers, 4)
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert debug.stacks(workers).groups[0].frames[0].place.startswith(__file__)


def test_a_profile_shows_where_one_rank_differs(workers, until):
    def compute():
        time.sleep(0.01)

    def decode():
        time.sleep(0.02)
        time.sleep(0.02)

    def loop(*parts):
        while True:
            for part in parts:
                part()

    workers.run.broadcast(lambda: loop(compute), lambda: loop(compute, decode), 2)
    until(lambda: debug.stacks(workers), lambda report: all(g.frames for g in report.groups))
    profile = debug.profile(workers, seconds=2, rate=100)
    (difference,) = profile.differences
    assert (difference.ranks, difference.others_share) == ([2], 0)
    assert any(frame.function.endswith("decode") for frame in difference.frames), profile
    assert str(profile).startswith("workers rank 2 spends ")
    assert "workers rank 2 alone" in profile._repr_html_()
    samples = sum(int(line.rpartition(" ")[2]) for line in profile.collapsed().splitlines())
    assert samples == sum(sum(s["samples"].values()) for s in profile.to_json()["stacks"])
    assert debug.profile(workers.slice(gpus=slice(0, 2)), seconds=0.3).differences == []


def test_bad_arguments_are_named(workers):
    with pytest.raises(LookupError, match="no mesh named 'nobody'.*workers"):
        debug.stacks("nobody")
    with pytest.raises(TypeError, match="not int"):
        debug.stacks(3)
    for seconds in (0, -1, 1e9, float("nan")):
        with pytest.raises(ValueError, match="seconds must be above 0 and at most 3600"):
            debug.profile(workers, seconds)
    with pytest.raises(ValueError, match="timeout"):
        debug.stacks(workers, timeout=float("inf"))


def test_a_host_that_does_not_answer_is_a_group(workers):
    workers.pid.call().get()
    agent = connection.current().agent
    agent.send_signal(signal.SIGSTOP)
    try:
        report = debug.stacks(workers, timeout=0.5)
    finally:
        agent.send_signal(signal.SIGCONT)
    assert [(group.ranks, group.state) for group in report.groups] == [([0, 1, 2, 3], "no answer")]
    assert report.notes[0].endswith(": no answer.")


def test_a_stopped_mesh_is_dead(spawn_procs):
    procs = spawn_procs(2)
    procs.stop().get()
    assert [(group.ranks, group.state) for group in debug.stacks(procs).groups] == [
        ([0, 1], "dead")
    ]
    assert str(debug.profile(procs, 0.1)).startswith("procs ranks 0,1: dead.")


def test_with_no_meshes_it_says_so(run_script):
    program = "from viceroy import debug; print(debug.stacks(), debug.profile(), sep='|')"
    assert run_script(program).stdout == "There are no meshes.|There are no meshes.\n"
