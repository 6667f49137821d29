"""Ranks on the stand-in for a GPU get the replay that ranks on a CPU get, and never wait for it."""

import linecache
import time

import pytest

import viceroy.replay
from viceroy._replay.format import digest, late, records
from viceroy._replay.format.tape import Tape
from viceroy._runtime.core import services, targets

exhaustive = pytest.mark.exhaustive
ROWS = {"history": 128, "step": 1024}


@pytest.fixture
def spawn(job, on_fake_gpu):
    def make(kind, wrapper="ddp"):
        viceroy.replay.configure(budget="512KiB", time_budget=1)
        ranks = job.spawn(job.load("gpu_jobs").Rank, wrapper, ROWS[kind], ranks=2)
        ranks.train.call(3).get(200)
        return ranks

    return make


def on_each(ranks, function):
    return list(services.gather_on(targets.resolve(ranks)[0], function, timeout=60).values())


def stop_the_device():
    import sys

    sys.modules["fake_gpu"].held_here = hold = sys.modules["fake_gpu"].held()
    hold.__enter__()


def start_the_device():
    import fake_gpu

    fake_gpu.held_here.__exit__(None, None, None)
    return [wait for wait in fake_gpu.waits() if "/viceroy/" in wait]


@pytest.mark.parametrize(
    ("kind", "wrapper"),
    [
        ("history", "ddp"),
        ("step", "fsdp"),
        pytest.param("history", "fsdp", marks=exhaustive),
        pytest.param("step", "ddp", marks=exhaustive),
    ],
)
def test_training_never_waits_and_its_replay_is_checked(job, spawn, kind, wrapper):
    ranks = spawn(kind, wrapper)
    for _ in range(12 if kind == "history" else 1):  # Past several checkpoints.
        on_each(ranks, stop_the_device)
        ranks.train.call(2).get(200)
        assert on_each(ranks, start_the_device) == [[], []]

    error = job.error_of(ranks.fail.call())
    events = list(Tape(error.trace))
    assert Tape(error.trace).manifest.get("kind", "history") == kind
    assert any(each == records.GAP for each, _ in events), error.__notes__
    for each, fields in events:
        if each == records.STEP:
            assert digest.is_array(digest.decode(fields[0]))
        elif each == records.COLLECTIVE and b"reduce" in fields[1]:
            assert digest.is_array(digest.decode(fields[2])[0])
    result = job.replay(error.trace)
    assert (result.outcome, str(result.error)) == ("reproduced", str(error.exception)), str(result)


@pytest.mark.parametrize(
    ("rank", "kind", "settings"), [(0, "history", ""), (1, "step", "budget=4MiB")]
)
def test_a_script_for_gpus_has_a_checked_replay_on_a_cpu(
    job, on_fake_gpu, script, rank, kind, settings
):
    trace, printed = script.run("for_gpus.py", rank, settings=settings)
    assert "stopped recording" not in printed
    manifest = Tape(trace).manifest
    assert (manifest.get("kind", "history"), manifest["actor"]["rank"]) == (kind, rank)
    assert manifest["gpu"] == "Stand-in"
    reductions = [
        digest.decode(fields[2])
        for each, fields in Tape(trace)
        if each == records.COLLECTIVE and fields[1].startswith(b"all_reduce")
    ]
    assert reductions and all(digest.is_array(given) for (given,) in reductions)
    result = job.replay(trace)
    assert result.outcome == "reproduced", f"{result}\n{printed}"
    assert f"ValueError: {result.error}" in printed


@exhaustive
def test_a_scripts_device_side_assert_replays_on_its_line(job, on_fake_gpu, script):
    trace, printed = script.run("for_gpus.py assert")
    assert "device-side assert" in printed
    result = job.replay(trace)
    assert (result.outcome, result.failure["type"]) == ("reproduced", "IndexError"), str(result)
    assert result.frames[-1].code.startswith("picked = ")


def test_a_device_side_assert_replays_as_an_error_on_its_line(job, spawn):
    error = job.error_of(spawn("history").look_up_too_far.call())
    assert "device-side assert" in str(error.exception)
    result = job.replay(error.trace)
    assert (result.outcome, result.failure["type"]) == ("reproduced", "IndexError"), str(result)
    assert result.frames[-1].code == "picked = weights[shift]"


def captured_operators():
    import fake_gpu

    return fake_gpu.captured()


@pytest.mark.parametrize("kind", ["step", pytest.param("history", marks=exhaustive)])
def test_recording_keeps_no_storage_and_adds_no_operator_to_a_cuda_graph(spawn, kind):
    ranks = spawn(kind)
    assert list(ranks.gather_and_drop.call().get(200).values()) == [[True] * 4] * 2
    ranks.capture.call().get(200)  # It raises if a query or a wait has spoilt the capture.
    for operators in on_each(ranks, captured_operators):
        assert any(each.startswith("native_batch_norm_backward") for each in operators)
        places = [each.partition(" ")[2].rpartition(":") for each in operators]
        ours = [linecache.getline(file, int(n)) for file, _, n in places if "/viceroy/" in file]
        assert [line for line in ours if "original(" not in line] == []  # Those are torch's own.


@exhaustive
def test_a_hung_ranks_trace_ends_where_its_device_stands(job, spawn):
    ranks, path = spawn("history"), job.root / "hung.vtrace"
    ranks.skip.call()
    waiter = ranks.slice(gpus=0)
    while b"all_reduce(float32[5])" not in [
        fields[1]
        for kind, fields in Tape(viceroy.replay.save_trace(waiter, path))
        if kind == records.COLLECTIVE
    ]:
        time.sleep(0.05)
    result = job.replay(path)
    assert "all_reduce(float32[5]) never returned" in str(result.error), str(result)


@exhaustive
def test_the_first_step_with_a_nan_is_saved_once_the_device_has_told_of_it(job, spawn):
    ranks = spawn("history")
    on_each(ranks, stop_the_device)
    ranks.train.call(2, scales=(1, 0)).get(200)
    on_each(ranks, start_the_device)
    while not list((job.root / "traces").glob("*.vtrace")):
        ranks.train.call(1).get(200)
    (trace,) = (job.root / "traces").iterdir()
    assert (Tape(trace).manifest["non_finite_step"], "rank1" in trace.name) == (3, True)
    result = job.replay(trace)
    assert (result.outcome, result.failure["type"]) == ("reproduced", "NonFiniteGradients"), result


def test_what_never_arrived_is_left_out():
    def resolved(*log, has_failure=False):
        resolver = late.Resolver([(records.LATE, [b"9", b"an error"])])
        return list(resolver.resolve(log, has_failure)), resolver.lacks_state

    def result(number):
        return records.RESULT, [b"1", late.reference(number, 0)]

    clock, gap = (records.INPUT, [b"time.time"]), (records.GAP, [])
    checkpoint = records.CHECKPOINT, [b"", late.reference(5, 0)]
    arrives = records.LATE, [b"2", b"data"]
    data, error = (records.RESULT, [b"1", b"data"]), (records.RESULT, [b"1", b"an error"])
    assert resolved(result(2), clock, arrives) == ([data, clock], False)
    assert resolved(result(9), (records.LATE, [b"9", b"junk"])) == ([error], False)
    assert resolved(result(1), result(2), result(3), clock, arrives) == ([data], False)
    assert resolved(result(3), clock, has_failure=True) == ([clock], False)
    assert resolved(clock, checkpoint) == ([clock, checkpoint], False)
    assert resolved(gap, checkpoint) == ([gap], True)
