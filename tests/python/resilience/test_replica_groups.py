import os
import random
import signal

import pytest
import torch

pytest.importorskip("torchft")

import viceroy.replay
from replica_jobs import Trainer, check_weights, history
from viceroy import debug
from viceroy.actor import ActorError, Channel, SupervisionError
from viceroy.fault_tolerance import Replica, ReplicaGroups

WAIT = 120


@pytest.fixture
def start(tmp_path, faults):
    made = []

    def make(replicas=2, kind="plain", gate=None, **options):
        arguments = (tmp_path, kind, gate)
        made.append(ReplicaGroups("trainers", Trainer, arguments, replicas=replicas, **options))
        return made[-1]

    yield make
    for groups in made:
        groups.stop().get(WAIT)
    assert faults.empty()


RECOVERY = [(1, "failed"), (1, "restarted"), (1, "healed")]


def test_the_others_train_on_while_one_is_away_and_it_is_healed(start):
    port, news = Channel.open()
    groups = start(3, gate=port)
    before = groups.pids.fanout().get(WAIT)
    running = groups.train.run(10, [(1, 0, 4, "die")], whole=3, port=port)
    heard = {what: release for what, _, release in (news.recv().get(WAIT) for _ in range(2))}
    assert [each.state for each in groups.status().get()] == ["up", "starting", "up"]
    heard["restarting"].send(None)

    sizes = running.get(WAIT)
    assert list(sizes) == [0, 1, 2]
    assert [sizes[0][step] for step in range(10)] == [3] * 4 + [2] * 6
    assert history(groups) == RECOVERY
    step = check_weights(groups, [0, 1, 2])

    assert groups.train.run(step + 3).get(WAIT)[1] == dict.fromkeys(range(step, step + 3), 3)
    assert check_weights(groups, [0, 1, 2]) == step + 3
    after = groups.pids.fanout().get(WAIT)
    assert (after[0], after[2], after[1][1]) == (before[0], before[2], before[1][1])
    assert after[1][0] != before[1][0]


def test_one_that_comes_back_after_the_end_is_healed_in_the_next_run(start):
    port, news = Channel.open()
    groups = start(gate=port)
    assert list(groups.train.run(6, [(0, 0, 2, "die")]).get(WAIT)) == [1]
    news.recv().get(WAIT)[-1].send(None)
    groups.ready().get(WAIT)
    assert [each.state for each in groups.status().get()] == ["behind", "up"]
    assert check_weights(groups, [1]) == 6
    groups.train.run(8, whole=2).get(WAIT)
    check_weights(groups, [0, 1])


def test_a_group_of_fsdp_ranks_is_restarted_whole(start):
    groups = start(kind="fsdp", procs={"gpus": 2})
    groups.train.run(6, [(1, 1, 3, "die")], whole=2).get(WAIT)
    assert history(groups) == RECOVERY
    assert "on rank 1" in groups.events().get()[0].message
    groups.train.run(check_weights(groups, [0, 1]) + 2).get(WAIT)
    check_weights(groups, [0, 1])


def test_with_min_replicas_the_survivor_waits(start):
    groups = start(min_replicas=2)
    sizes = groups.train.run(6, [(1, 0, 3, "die")]).get(WAIT)
    assert sizes == {0: dict.fromkeys(range(6), 2), 1: dict.fromkeys(range(3, 6), 2)}
    assert check_weights(groups, [0, 1]) == 6


def test_one_that_raises_is_restarted_and_its_trace_replays(start):
    groups = start()
    groups.train.run(6, [(1, 0, 3, "raise")], whole=2).get(WAIT)
    assert history(groups) == RECOVERY
    check_weights(groups, [0, 1])
    failure = groups.events().get()[0]
    assert "FloatingPointError: a bit has flipped" in failure.message
    replayed = viceroy.replay.run(failure.trace)
    assert replayed.outcome == "reproduced", replayed


def test_an_error_on_all_is_the_callers_and_the_state_is_kept(start):
    groups = start()
    groups.train.run(3).get(WAIT)
    mistake = pytest.raises(ActorError, match="step 3 has ended without a call of commit")
    with viceroy.configured(error_grace="1m"), mistake:
        groups.forget_to_commit.run().get(WAIT)
    groups.train.run(5).get(WAIT)
    assert history(groups) == [] and check_weights(groups, [0, 1]) == 5


def test_when_all_die_training_starts_again_from_the_checkpoint(start):
    groups = start()
    groups.train.run(3).get(WAIT)
    groups.save.fanout().get(WAIT)
    groups.train.run(5).get(WAIT)
    for replica in range(2):
        groups.kill(replica).get(WAIT)
    with pytest.raises(SupervisionError, match="No replica of trainers holds the state"):
        groups.state.fanout().get(WAIT)
    sizes = groups.train.run(7, whole=2).get(WAIT)
    assert min(min(each, default=99) for each in sizes.values()) == 3
    assert "state_lost" in [kind for _, kind in history(groups)]
    check_weights(groups, [0, 1])


def test_a_run_ends_when_one_replica_leaves_it_early(start):
    groups = start()
    assert groups.leave_early.run().get(WAIT) == {0: None}
    assert "when another had returned" in groups.events().get()[0].message


def test_replicas_that_keep_their_quorum_follow_one_that_leaves_it(start):
    groups = start()
    groups.train.run(1).get(WAIT)
    assert groups.go_back.run([0, 1], 4).get(WAIT) == dict.fromkeys([0, 1], [1, 2, 1, 2, 3])
    assert groups.go_back.run([1], 8).get(WAIT) == dict.fromkeys([0, 1], [4, 5, 6, 7])
    assert history(groups) == [] and check_weights(groups, [0, 1]) == 8
    assert groups.train_unequally.run(11).get(WAIT) == {0: None}
    assert "when another had returned" in groups.events().get()[0].message


def test_kills_at_any_moment_leave_the_weights_right(start):
    """Kills also land in quorums, in the making of groups and in healing."""
    chance = random.Random(0)
    groups = start(3, max_restarts=100)
    groups.train.run(1).get(WAIT)
    step = 1
    for _ in range(4):
        running = groups.train.run(step + chance.choice([1, 20]), whole=3)
        for _ in range(2):
            running.exception(chance.random() / 4)
            victim = chance.randrange(3)
            if any(each.state == "up" and each.replica != victim for each in groups.status().get()):
                groups.kill(victim).get(WAIT)
        running.get(WAIT)
        groups.train.run(step, whole=3).get(WAIT)
        step = check_weights(groups, [0, 1, 2])
    assert "state_lost" not in [kind for _, kind in history(groups)]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_replicas_on_gpus_heal_over_nccl(start):
    groups = start(kind="cuda")
    groups.train.run(6, [(1, 0, 3, "die")], whole=2).get(WAIT)
    assert history(groups) == RECOVERY
    check_weights(groups, [0, 1])


def test_a_hang_is_diagnosed_and_shown_in_the_stacks(start):
    groups = start(3)
    groups.train.run(2).get(WAIT)
    running = groups.train.run(6, [(1, 0, 3, "hang")], whole=3)
    for _ in range(4):  # Each watches for a second or two, and the first may see it still at work.
        findings = debug.diagnose(groups).findings
        if findings and findings[0].kind == "stuck" and findings[0].victims:
            break
    assert findings[0].kind == "stuck", findings
    assert (findings[0].mesh, findings[0].ranks) == ("trainers-1", [0])
    assert "all_reduce" in findings[0].message and "trainers-2" in findings[0].message
    functions = {g.mesh: [f.function for f in g.frames] for g in debug.stacks(groups).groups}
    assert "Trainer.misbehave" in functions["trainers-1"]
    assert "Trainer.train" in functions["trainers-0"]
    groups.kill(1).get(WAIT)
    running.get(WAIT)
    check_weights(groups, [0, 1, 2])


def test_a_breakpoint_outlasts_the_timeout_and_a_hang_does_not(start):
    groups = start(timeout=4)
    groups.ready().get(WAIT)
    point = debug.break_at("trainers-1", "loss_of", condition="step == 2")
    running = groups.train.run(6, [(1, 0, 4, "hang")], whole=2)
    stopped = debug.wait(timeout=WAIT)
    assert stopped.eval("size") == {0: 2}
    with pytest.raises(TimeoutError):
        running.get(6)
    assert history(groups) == []
    point.remove()
    stopped.resume()
    running.get(WAIT)
    assert history(groups)[:3] == RECOVERY
    assert "kept the others waiting for over 4 s" in groups.events().get()[0].message
    check_weights(groups, [0, 1])


def test_a_run_ends_if_the_lighthouse_dies(start):
    groups = start()
    groups.train.run(1).get(WAIT)
    (lighthouse,) = viceroy._runtime.core.targets.resolve("trainers-lighthouse")
    running = groups.train.run(10**9)
    os.kill(
        viceroy._runtime.core.services.run_on(lighthouse, os.getpid).get(WAIT)[0], signal.SIGKILL
    )
    with pytest.raises(SupervisionError, match="No quorum can form"):
        running.get(WAIT)


def test_mistakes_are_named():
    model = torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match="loader .list. cannot be copied from a peer"):
        Replica(model=model, loader=[])
    with pytest.raises(ValueError, match="give the model"):
        Replica()
    with pytest.raises(RuntimeError, match="an actor that ReplicaGroups has started"):
        Replica(model=model)
    with pytest.raises(ValueError, match="min_replicas is 3, and there are only 2"):
        ReplicaGroups("trainers", Trainer, ("folder",), replicas=2, min_replicas=3)
