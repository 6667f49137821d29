"""Training jobs replay with no peers. A small budget makes checkpoints come every few steps."""

import re
import time

import pytest
import torch

import viceroy.replay
from viceroy._replay.format import records
from viceroy._replay.format.tape import Tape
from viceroy._replay.play.debugging import ReplayDebugger
from viceroy._replay.play.launch import Plan

pytestmark = pytest.mark.also_on_fake_gpu


def has_a_gap(trace):
    return any(kind == records.GAP for kind, _ in Tape(trace))


def assert_reproduces(job, error):
    result = job.replay(error.trace)
    assert (result.outcome, str(result.error)) == ("reproduced", str(error.exception)), str(result)
    assert not any("compared to within" in note for note in result.notes)


@pytest.mark.parametrize(("wrapper", "one_call"), [("ddp", False), ("fsdp", False), ("fsdp", True)])
def test_the_loss_is_equal_bit_for_bit_past_several_checkpoints(job, wrapper, one_call):
    viceroy.replay.configure(budget="1MiB")
    trainers = job.spawn(job.load("torch_jobs").Trainer, wrapper, ranks=2)
    if one_call:
        error = job.error_of(trainers.train.call(100, bad_step=50))
    else:
        for _ in range(50):
            trainers.step.call().get(120)
        error = job.error_of(trainers.step.call(bad=True))
    assert error.ranks == [1]
    assert "after a loss of 0x" in str(error.exception)
    assert has_a_gap(error.trace)
    assert viceroy.replay.info(error.trace).counts["steps"] < 35
    assert_reproduces(job, error)


def test_a_ddp_rank_goes_back_to_earlier_steps_and_a_fix_is_tried_on_it(job):
    viceroy.replay.configure(budget="1MiB")
    trainers = job.spawn(job.load("torch_jobs").Trainer, "ddp", ranks=2)
    losses = [trainers.step.call().get(120).item(gpus=1) for _ in range(40)]
    trace = job.error_of(trainers.step.call(bad=True)).trace
    fixed = job.root / "fixed.py"
    fixed.write_text((job.folder / "torch_jobs.py").read_text().replace("if bad and", "if 0 and"))

    result = job.replay(trace, source_map={"torch_jobs.py": fixed})
    assert "the failure is gone" in result.summary, str(result)
    with ReplayDebugger(Plan(trace)) as traveller:
        traveller.start()
        assert traveller.wait().eval("self.losses")[0] == losses
        traveller.jump(39)
        assert traveller.wait().eval("self.losses")[0] == losses[:38]


def test_a_snapshot_says_how_to_record_the_failing_steps_and_that_works(job):
    viceroy.replay.configure(budget="64KiB")
    trainer = job.load("torch_jobs").Trainer
    error = job.error_of(job.spawn(trainer, "ddp", ranks=2).train.call(100, bad_step=40))
    snapshot = viceroy.replay.run(error.trace)
    assert snapshot.outcome == "snapshot"
    assert snapshot.frames[0].locals["step"] == "40"

    advice = re.search(r"viceroy\.replay\.configure\(.*?\)\)", str(snapshot))[0]
    assert advice == 'viceroy.replay.configure(mode="full", ranks=[1], steps=range(35, 41))'
    exec(advice)
    error = job.error_of(job.spawn(trainer, "ddp", ranks=2).train.call(100, bad_step=40))
    assert viceroy.replay.info(error.trace).counts["steps"] == 3 + 5
    assert_reproduces(job, error)


SCRIPT = """
import torch, torch.distributed as dist
from tqdm import tqdm

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
losses = []
for epoch in range(10):
    for step in tqdm(range(10)):
        loss = model(torch.randn(4, 64)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        assert dist.get_rank() == 0 or (epoch, step) != (7, 4), sum(losses)
"""


def test_a_torchrun_script_leaves_a_bounded_trace(job, run_script, monkeypatch):
    monkeypatch.setenv("VICEROY_RECORD", f"budget=1MiB directory={job.root}/traces")
    done = run_script(SCRIPT, flags=["--nproc-per-node", "2"])
    (trace,) = (job.root / "traces").iterdir()
    assert f"viceroy replay {trace}" in done.stderr
    (job.root / "script.py").unlink()
    assert has_a_gap(trace)
    result = job.replay(trace)
    assert result.outcome == "reproduced", str(result)
    assert result.frames[-1].line == 16
    assert f"AssertionError: {result.error}" in done.stderr


@pytest.mark.parametrize(("workers", "epochs"), [(2, 2), (0, 40)])
def test_shuffled_batches_come_back_with_the_dataset_gone(job, workers, epochs):
    viceroy.replay.configure(budget="600KiB")
    (job.folder / "data").mkdir()
    for index in range(24):
        (job.folder / "data" / str(index)).write_text(str(index))
    checkpoint = job.root / "model.pt"
    reader = job.spawn(job.load("torch_jobs").Reader, workers)
    error = job.error_of(reader.train.call_one(epochs, str(checkpoint)))
    assert viceroy.replay.info(error.trace).files == {}
    assert workers or has_a_gap(error.trace)
    checkpoint.write_text("a later checkpoint")
    assert_reproduces(job, error)
    assert checkpoint.read_text() == "a later checkpoint"


def test_stops_at_a_collective_that_never_returned(job):
    averagers = job.spawn(job.load("torch_jobs").Averager, ranks=2)
    averagers.mean.call([1, 1]).get(120)
    averagers.skip.call()
    waiter, path = averagers.slice(gpus=0), job.root / "hung.vtrace"
    while viceroy.replay.info(viceroy.replay.save_trace(waiter, path)).counts["collectives"] < 2:
        time.sleep(0.05)  # Nothing but the log says that a rank has entered a collective.
    result = job.replay(path)
    assert result.outcome == "reproduced", str(result)
    assert "all_reduce(float32[5]) never returned" in str(result.error)
    assert result.frames[-1].code == "dist.all_reduce(torch.ones(5))"


def test_names_the_collective_and_the_rank_that_fed_it_a_nan_and_there_the_operation(job):
    viceroy.replay.configure(budget="128KiB")
    averagers = job.spawn(job.load("torch_jobs").Averager, ranks=3)
    for _ in range(250):
        averagers.mean.broadcast([1, 1, 1])
    job.error_of(averagers.mean.call([1, 1, 0]))
    victim, culprit = (viceroy.replay.save_trace(averagers.slice(gpus=rank)) for rank in (0, 2))

    assert has_a_gap(victim)
    origin = job.replay(victim).non_finite
    assert (origin.kind, origin.ranks, origin.message.index) == ("collective", [2], 251)
    assert "all_reduce(float32[3]), fed by rank 2" in origin.text
    done = job.command(culprit, "--nan")
    assert "div made NaN from float32[3] = 0" in done.stdout, done.stdout + done.stderr
    assert "average = total / count[self.rank]" in done.stdout


def test_finds_the_forward_line_whose_backward_pass_made_a_nan(job):
    error = job.error_of(job.spawn(job.load("torch_jobs").Rooter).slope.call_one(0.0))
    origin = job.replay(error.trace, find_nan=True).non_finite
    assert origin.kind == "operation" and "SqrtBackward0" in origin.text
    assert origin.frame.code == "length = (point * point).sqrt()"


def test_finds_a_nan_of_a_batch(job):
    (job.folder / "data").mkdir()
    for index in range(24):
        (job.folder / "data" / str(index)).write_text("nan" if index == 5 else "1")
    reader = job.spawn(job.load("torch_jobs").Reader, 0)
    error = job.error_of(reader.train.call_one(2, str(job.root / "model.pt")))
    origin = job.replay(error.trace, find_nan=True).non_finite
    assert (origin.kind, origin.frame.code) == (
        "batch",
        "for index, batch in enumerate(self.loader):",
    )
    assert origin.step < 6


def pretend_to_have_a_gpu():
    """A bootstrap. The actor's thread gets the stand-in device when the recorder looks for one."""
    from viceroy._replay.inputs import gpu
    from viceroy._replay.record import process

    def is_present(torch):
        gpu.is_present = lambda _: False
        gpu.stand_in_if_absent(torch)
        return True

    gpu.is_present, process.gpu = is_present, lambda: "a pretence"


@pytest.mark.parametrize(
    "real", [pytest.param(True, marks=pytest.mark.gpu), False], ids=["real", "pretended"]
)
@pytest.mark.not_on_fake_gpu("it has a GPU of its own")
def test_a_full_recording_from_a_gpu_replays_without_one(job, monkeypatch, real):
    if real != torch.cuda.is_available():
        pytest.skip("needs a GPU" if real else "this machine has a real GPU")
    viceroy.replay.configure(mode="full")
    procs = job.procs(bootstrap=None if real else pretend_to_have_a_gpu)
    error = job.error_of(procs.spawn("job", job.load("torch_jobs").OnDevice).train.call_one())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = job.replay(error.trace)
    assert result.outcome == "reproduced", str(result)
    assert "the trace is from a GPU" in str(result)
