"""Programs that nobody wrote with diagnosis in mind: right ones give no finding, and a planted
fault gives the planted rank."""

import runpy
import time

import pytest

from generated_jobs import FAULTS, generate, simulate
from viceroy import debug
from viceroy.diagnosis._evidence import findings_in

SEEDS = [range(40), (117, 423), pytest.param(range(40, 1000), marks=pytest.mark.exhaustive)]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_a_right_program_gives_no_finding_at_any_moment(seeds):
    for seed in seeds:
        program = generate(seed)
        for moves in (7 + seed % 50, None):
            found = findings_in(simulate(program, seed, moves))
            assert found == [], f"seed {seed} after {moves} moves:\n{program.source}"


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_gives_the_planted_rank(fault, seeds):
    for seed in seeds:
        program = generate(seed, fault)
        found = findings_in(simulate(program, seed))
        told = "\n".join(each["message"] for each in found)
        culprits = [each["culprits"] for each in found]
        if [each["kind"] for each in found] == ["call_cycle"] and fault == "skip":
            # It went on to a send or a receive, and nothing tells which side is early.
            culprits = [[program.culprit] * (program.culprit in culprits[0])]
        assert culprits == [[program.culprit]], f"seed {seed}:\n{told}\n{program.source}"


@pytest.mark.exhaustive
@pytest.mark.parametrize(("seed", "fault"), list(enumerate([None, None, *FAULTS])))
@pytest.mark.also_on_fake_gpu
def test_real_ranks_give_the_same_answer(world, tmp_path, seed, fault):
    program = generate(seed, fault)
    (path := tmp_path / "program.py").write_text(program.source)
    ranks = world(program.size)
    call = ranks.run.call(lambda rank: runpy.run_path(str(path)) and None)
    if fault is None:
        call.get()
        assert [each for each in debug.diagnose(ranks).findings if each.kind != "straggler"] == []
        return
    deadline = time.monotonic() + 60
    while not (found := [f for f in debug.diagnose(ranks).findings if f.kind != "straggler"]):
        assert time.monotonic() < deadline
    assert found[0].ranks == [program.culprit], found
