"""A model that is too large for a history leaves its failing step, or else its failing layer."""

import re
import shutil
import subprocess
import sys
from collections import namedtuple

import pytest

import viceroy.replay
from viceroy._commands.replay import Options, perform
from viceroy._replay.play.debugging import ReplayDebugger
from viceroy._replay.play.launch import Plan

pytestmark = pytest.mark.also_on_fake_gpu

WEIGHTS = 4 * (2 * 2048 * 32 + 2048 + 2 * (2 * 32 * 256 + 256 + 32))  # Of with_torch.py's model.


def manifest_of(trace):
    return viceroy.replay.info(trace).manifest


def assert_reproduces(job, trace, printed):
    result = job.replay(trace)
    assert result.outcome == "reproduced", f"{result}\n{printed}"
    assert f"{result.failure['type']}: {result.error}" in printed
    return result


@pytest.mark.parametrize(
    ("words", "rank", "step"),
    [
        ("pretrained", 0, 40),
        ("pretrained fsdp accumulate", 1, 5),
        ("", 1, 0),  # With the weights that DDP sent it.
        pytest.param("pretrained fsdp", 0, 0, marks=pytest.mark.exhaustive),
        pytest.param("accumulate", 1, 1, marks=pytest.mark.exhaustive),
        pytest.param("average normalize", 1, 4, marks=pytest.mark.exhaustive),
    ],
)
def test_a_step_replays_bit_for_bit_from_little_more_than_the_weights(
    job, script, words, rank, step
):
    script.prepare("with_torch.py")
    trace, printed = script.run(f"with_torch.py {words}", rank, step)
    manifest = manifest_of(trace)
    assert (manifest["kind"], manifest["needs"], manifest["actor"]["rank"]) == ("step", {}, rank)
    assert viceroy.replay.info(trace).counts.get("steps", 0) <= 2
    if step and "accumulate" not in words:
        assert trace.stat().st_size < 1.25 * WEIGHTS
    assert_reproduces(job, trace, printed)


def test_a_failure_after_the_backward_pass_has_the_reduced_gradients(job, script):
    assert_reproduces(job, *script.run("with_torch.py late"))


def test_a_dead_rank_gets_its_weights_from_a_replica(job, script):
    trace, _ = script.run("with_torch.py die")
    result = job.replay(trace)
    assert result.outcome == "reproduced", str(result)
    assert "SIGSEGV" in result.summary and "raise_signal" in result.frames[-1].code


def test_a_dead_rank_whose_shards_nobody_has_says_so(job, script):
    trace, printed = script.run("with_torch.py die fsdp")
    assert "the rank is dead, and no replica has the weights" in printed
    assert job.replay(trace).outcome == "snapshot"


@pytest.mark.parametrize("words", [pytest.param("", marks=pytest.mark.exhaustive), "fsdp"])
def test_a_hung_rank_is_saved_from_another_terminal(job, script, words):
    trace = job.root / "hung.vtrace"
    with script.start(f"with_torch.py hang {words}") as process:
        try:
            assert any("hanging" in line for line in process.stdout)
            command = [
                sys.executable,
                "-m",
                "viceroy",
                "save-trace",
                "--controller",
                str(process.pid),
            ]
            refused = subprocess.run(
                [*command, "ranks", "7", trace], capture_output=True, text=True
            )
            while not trace.exists() or "recv" not in str(viceroy.replay.run(trace).error):
                done = subprocess.run(
                    [*command, "ranks", "1", trace], capture_output=True, text=True
                )
                assert done.stdout.startswith(f"Saved {trace}"), done.stderr
                assert viceroy.replay.info(trace).manifest["attached"] > WEIGHTS * 0.9
        finally:
            process.terminate()
    assert refused.returncode == 2 and "rank 7" in refused.stderr
    result = job.replay(trace)
    assert result.outcome == "reproduced" and "never returned" in str(result.error), str(result)


@pytest.mark.parametrize("words", ["", pytest.param("fsdp", marks=pytest.mark.exhaustive)])
def test_a_running_rank_waits_while_its_step_is_saved(job, script, words):
    trace = job.root / "running.vtrace"
    with script.start(f"with_torch.py {words}", step=10**6) as process:
        try:
            assert any("past the head" in line for line in process.stdout)
            command = [sys.executable, "-m", "viceroy", "save-trace", "ranks", "0", trace]
            subprocess.run([*command, "--controller", str(process.pid)], check=True)
        finally:
            process.terminate()
    assert "fell_back" not in manifest_of(trace)
    result = job.replay(trace)
    assert result.outcome == "completed", str(result)


def test_a_step_can_be_debugged_mended_and_cut_down_to_its_layer(job, script):
    trace, printed = script.run("with_torch.py bad")
    source = job.root / "with_torch.py"
    text = (job.folder / "with_torch.py").read_text()
    assert_reproduces(job, trace, printed)

    with ReplayDebugger(Plan(trace)) as traveller:
        traveller.start()
        assert traveller.wait().eval("int(inputs[3]), step")[0] == (2048, 6)
        traveller.step_back()
        assert traveller.wait().eval("step")[0] == 6
        traveller.reverse_continue()  # To the end of the step before, and not into the head.
        assert traveller.wait().eval("step")[0] == 5

    source.write_text(text.replace("model(inputs)", "model(inputs % VOCABULARY)"))
    assert job.replay(trace, source_map={"with_torch.py": source}).outcome == "completed"

    layer = job.root / "layer.vtrace"
    done = job.command(trace, "--minimize", layer)
    assert done.stdout.startswith("reproduced: rank 1 raised in the layer module.0 (Embedding)"), (
        done
    )
    assert layer.stat().st_size < 0.5 * WEIGHTS
    assert job.command(trace, "--minimize", layer).returncode == 2
    assert "with_torch.py, line" in done.stdout
    assert job.replay(layer, source_map={"with_torch.py": source}).outcome == "inconclusive"
    assert "(Pdb" in job.command(layer, "--pdb", input="back\nq\n").stdout
    written = viceroy.replay.write_test(layer, job.root / "test_layer.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", written[0]], capture_output=True, text=True
    )
    assert done.returncode == 1 and "IndexError" in done.stdout


@pytest.mark.parametrize("words", [pytest.param("", marks=pytest.mark.exhaustive), "fsdp"])
def test_past_the_quota_the_layer_is_the_trace(job, script, words):
    trace, printed = script.run(
        f"with_torch.py bad {words}", settings="budget=4MiB trace_quota=300KiB"
    )
    assert re.search(
        r"holds just the layer \S*0 \(Embedding\).* and trace_quota is 300 KiB", printed
    )
    assert_reproduces(job, trace, printed)


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("", ""),
        pytest.param("", "budget=4MiB", marks=pytest.mark.exhaustive),
        ("fsdp", "budget=4MiB"),
    ],
)
def test_the_first_step_with_a_nan_is_kept_though_the_job_runs_on(
    job, script, request, words, settings
):
    if settings and request.getfixturevalue("backend") == "nccl":
        pytest.skip("a busy GPU overwrites a large model's weights before it tells of the NaN")
    trace, printed = script.run(f"with_torch.py nan {words}", settings=settings)
    assert "The gradients of rank 1 were first not finite in step 6" in printed
    source = job.root / "with_torch.py"
    source.write_text((job.folder / "with_torch.py").read_text().replace("scale = 0.0", "pass"))
    result = job.replay(trace, find_nan=True)
    assert (result.outcome, result.failure["type"]) == ("reproduced", "NonFiniteGradients"), result
    assert result.non_finite.frame.code == "(loss * scale / scale).backward()"
    assert job.replay(trace, source_map={"with_torch.py": source}).outcome == "completed"


WIDE = """
import os, torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2048, 1024))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step in range(1000):
    loss = model(torch.randn(1, 2048)).square().mean()
    if step == int(os.environ["FAIL_STEP"]) and dist.get_rank() == 0:
        raise ValueError(loss.item().hex())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("step", "kind"), [pytest.param(5, None, marks=pytest.mark.exhaustive), (90, "step")]
)
def test_a_history_that_copies_too_much_gives_way_to_steps(job, script, step, kind):
    (job.folder / "wide.py").write_text(WIDE)
    trace, printed = script.run("wide.py", 0, step, "time_budget=0.001")
    assert manifest_of(trace).get("kind") == kind
    assert_reproduces(job, trace, printed)


ACTORS = """
import torch
from torch import nn
from viceroy.actor import Actor, endpoint

class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(300, 300))

    def forward(self, hidden, limit):
        score = (hidden @ self.weight).float().abs().max()
        if score > limit:
            raise OverflowError(score.item().hex())
        return score

class Learner(Actor):
    def __init__(self):
        self.first, self.gate = nn.Linear(300, 300), Gate()
        self.optimizer = torch.optim.Adam([*self.first.parameters(), self.gate.weight])

    @endpoint
    def step(self, limit=1e9):
        with torch.autocast("cpu", torch.bfloat16):
            loss = self.gate(self.first(torch.randn(2, 300)), limit)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @endpoint
    def load(self):
        self.gate.weight.data.normal_()

    @endpoint
    def meddle(self):
        self.first.weight.data.mul_(2)
        self.gate(torch.randn(2, 300), 0)
"""


@pytest.fixture
def learner(job):
    viceroy.replay.configure(budget="4MiB", time_budget=1)
    learner = job.spawn(job.cell(ACTORS)["Learner"])
    for _ in range(5):
        learner.step.call_one().get(120)
    return learner


def test_an_actors_step_survives_the_calls_that_were_queued_behind_it(job, learner):
    learner.load.call_one()
    failing = learner.step.call_one(0)
    for _ in range(3):
        learner.step.call_one().get(120)
    error = job.error_of(failing)
    assert manifest_of(error.trace)["kind"] == "step", error.__notes__
    result = job.replay(error.trace)
    assert (result.outcome, str(result.error)) == ("reproduced", str(error.exception)), str(result)


def test_weights_that_have_moved_leave_a_layer_that_can_be_mended(job, learner):
    error = job.error_of(learner.meddle.call_one())
    assert "the weights have changed since its step began" in error.__notes__[-2]
    result = job.replay(error.trace)
    assert (result.outcome, str(result.error)) == ("reproduced", str(error.exception)), str(result)
    job.cell(ACTORS.replace("score > limit", "score < limit"))
    assert perform(Options(error.trace, fix=True)).outcome == "completed"


def test_a_nearly_full_disk_gets_the_layer_with_its_autocast(job, learner, monkeypatch):
    usage = namedtuple("usage", "free")(500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    error = job.error_of(learner.step.call_one(0))
    assert (
        "the layer (Gate)" in error.__notes__[-2] and "the disk has room for" in error.__notes__[-2]
    )
    result = job.replay(error.trace)
    assert (result.outcome, str(result.error)) == ("reproduced", str(error.exception)), str(result)
