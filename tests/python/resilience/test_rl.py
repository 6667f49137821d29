import gc
import math
import pickle
import types
import weakref

import pytest
import torch
import torch.distributed as dist

from viceroy import rl
from viceroy.actor import Actor, ActorError, current_rank, endpoint, this_proc
from viceroy.rdma import RDMAError
from viceroy.spmd import setup_torch_elastic_env


def make_model(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)]
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


def filled_with(model, value):
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.fill_(value)


def values_in(model):
    return {value for each in model.state_dict().values() for value in each.flatten().tolist()}


class Source(Actor):
    def __init__(self, sharded=False, frozen=False, **options):
        self.model = make_model(1)
        self.model[1].requires_grad_(not frozen)
        if sharded:
            from torch.distributed.fsdp import fully_shard

            dist.init_process_group("gloo")
            fully_shard(self.model)
        self.publisher = rl.WeightPublisher(self.model, **options)

    @endpoint
    def publish(self, value=None):
        if value is not None:
            filled_with(self.model, value)
        weights = self.publisher.publish()
        filled_with(self.model, 99)  # Training goes on.
        return weights if current_rank().rank == 0 else None


def test_the_last_versions_load_and_an_overwritten_one_is_refused(spawn_procs):
    source = spawn_procs(1).spawn("source", Source)
    first, second, third = (source.publish.call_one(value).get(60) for value in (1, 2, 3))
    model = make_model(0)
    for weights in (third, second):
        weights.load_into(model).get(60)
        assert values_in(model) == {weights.version}
    with pytest.raises(rl.StaleWeightsError, match="version 1 .* overwritten"):
        first.load_into(model).get(60)
    assert values_in(model) == {2}
    assert third.nbytes == 4 * (16 + 4 + 4 + 4 * 4) + 8  # The tied weight counts once.


def test_a_version_that_is_overwritten_during_the_read_is_refused(monkeypatch):
    publisher = rl.WeightPublisher(make_model(1), slots=1)
    weights, submit = publisher.publish(), rl._weights.RDMAAction.submit

    class Overtaken(rl._weights.RDMAAction):
        def submit(self, timeout):
            publisher.publish()
            return submit(self, timeout=timeout)

    monkeypatch.setattr(rl._weights, "RDMAAction", Overtaken)
    with pytest.raises(rl.StaleWeightsError):
        weights.load_into(make_model(0)).get(60)


def test_a_weight_that_has_changed_its_shape_or_dtype_is_published_as_it_is():
    model = torch.nn.Linear(2, 2)
    publisher = rl.WeightPublisher(model, slots=1)
    publisher.publish()
    model.weight = torch.nn.Parameter(torch.ones(3, 2))
    model.bias = torch.nn.Parameter(torch.full([2], 0.1, dtype=torch.float64))
    other = torch.nn.Linear(2, 3).double()
    other.bias = torch.nn.Parameter(torch.zeros(2, dtype=torch.float64))
    publisher.publish().load_into(other).get(60)
    assert values_in(other) == {1, 0.1}


def sent(weights):
    return pickle.loads(pickle.dumps(weights))


def copies_in(publisher):
    return [weakref.ref(copy) for slot in publisher._slots for copy, _ in slot.copies.values()]


def assert_freed(weights):
    with pytest.raises(rl.StaleWeightsError, match="version 1 .* has been freed"):
        weights.load_into(make_model(0)).get(60)
    for entry in weights._entries.values():
        with pytest.raises(RDMAError, match="it has been dropped"):
            entry.buffer.read_into(bytearray(entry.buffer.size())).get(60)


def test_closing_a_publisher_frees_its_copies():
    publisher = rl.WeightPublisher(make_model(1))
    weights, copies = publisher.publish(), copies_in(publisher)
    publisher.close()
    assert copies and not any(copy() is not None for copy in copies)
    assert_freed(weights)
    with pytest.raises(RuntimeError, match="has been closed"):
        publisher.publish()


def test_publishers_that_are_let_go_leave_only_the_last_versions_of_a_live_model():
    model = make_model(1)
    first, *last = (sent(rl.WeightPublisher(model).publish()) for _ in range(3))
    assert_freed(first)
    for weights in last:
        weights.load_into(make_model(0)).get(60)
    del model
    gc.collect()
    for weights in last:
        assert_freed(weights)


def test_a_handle_in_the_trainers_process_keeps_its_version():
    weights, model = rl.WeightPublisher(make_model(1)).publish(), make_model(0)
    gc.collect()
    weights.load_into(model).get(60)
    torch.testing.assert_close(model.state_dict(), make_model(1).state_dict(), rtol=0, atol=0)


def test_a_stopped_trainer_frees_its_copies_in_a_proc_that_lives_on(spawn_procs):
    procs = spawn_procs(1)
    source = procs.spawn("source", Source)
    weights = source.publish.call_one().get(60)
    source.stop().get(60)
    assert_freed(weights)


def test_the_copy_of_a_weight_that_the_model_has_lost_is_freed():
    model = torch.nn.Linear(2, 2)
    publisher = rl.WeightPublisher(model, slots=1)
    bias = publisher.publish()._entries["bias"].buffer
    model.bias = None
    publisher.publish()
    with pytest.raises(RDMAError, match="it has been dropped"):
        bias.read_into(torch.empty(2)).get(60)


def test_frozen_weights_can_be_left_out_and_the_rest_cast(spawn_procs):
    options = {"frozen": True, "trainable_only": True, "dtype": torch.bfloat16}
    weights = spawn_procs(1).spawn("source", Source, **options).publish.call_one(5).get(60)
    model = make_model(0)
    weights.load_into(model).get(60)
    assert values_in(model[0]) == values_in(model[2]) == {5} and values_in(model[1]) == {0, 1}
    assert weights.nbytes == 2 * (16 + 4 + 4)


def test_a_sharded_trainer_publishes_whole_weights(spawn_procs):
    procs = spawn_procs(2)
    setup_torch_elastic_env(procs)
    weights, _ = procs.spawn("source", Source, sharded=True).publish.call().get(120).values()
    model = make_model(0)
    weights.load_into(model).get(60)
    torch.testing.assert_close(model.state_dict(), make_model(1).state_dict(), rtol=0, atol=0)


def test_weights_that_do_not_fit_are_refused_before_any_is_read():
    weights = rl.WeightPublisher(make_model(1)).publish()
    with pytest.raises(ValueError, match="no '0.weight'; its names begin with 'weight'"):
        weights.load_into(torch.nn.Linear(4, 4))
    with pytest.raises(ValueError, match=r"0.weight is \(4, 4\) in the weights, and \(3, 4\)"):
        weights.load_into(torch.nn.Sequential(torch.nn.Linear(4, 3)))


def test_the_buffer_waits_for_fresh_items_and_reuses_and_drops_as_told():
    buffer = this_proc().spawn("buffer", rl.ReplayBuffer, max_age=1, uses=2, capacity=3)

    def add(*items):
        for name, version in items:
            buffer.add.call_one(types.SimpleNamespace(name=name, version=version)).get(60)

    def names(pending):
        return "".join(item.name for item in pending.get(60))

    add(("a", 0), ("b", 0), ("c", 0), ("d", 1))
    assert names(buffer.sample.call_one(2, version=1)) == "bc"
    waiting = buffer.sample.call_one(2, version=2)
    add(("e", 0), ("f", 2))
    assert names(waiting) == names(buffer.sample.call_one(2, version=2)) == "df"
    counts = {"held": 0, "added": 6, "sampled": 6, "too_old": 3, "overflowed": 1}
    assert buffer.counts.call_one().get(60) == counts
    with pytest.raises(ActorError, match="cannot sample 4 items from a capacity of 3"):
        buffer.sample.call_one(4, version=0).get(60)
    with pytest.raises(ActorError, match="needs an integer `version`"):
        buffer.add.call_one("text").get(60)
    buffer.stop().get(60)


class Counting(torch.nn.Module):
    """A language model whose logits depend on all earlier tokens, and whose cache is those."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(4, 4, generator=torch.manual_seed(0)))

    def forward(self, tokens, *, use_cache, logits_to_keep, past_key_values=None):
        seen = tokens if past_key_values is None else torch.cat([past_key_values, tokens], 1)
        logits = self.table[seen.cumsum(1) % 4][:, -logits_to_keep:]
        return types.SimpleNamespace(logits=logits, past_key_values=seen)


def test_sampling_is_seeded_stops_and_agrees_with_the_trainers_logprobs():
    model = Counting()
    options = {"count": 16, "max_tokens": 5, "temperature": 2.0, "stop": 3}
    rollout = rl.sample(model, [1, 2], seed=7, **options)
    completions = rollout.completions()
    assert completions == rl.sample(model, [1, 2], seed=7, **options).completions()
    assert completions != rl.sample(model, [1, 2], seed=8, **options).completions()
    assert all(3 not in each[:-1] and (each[-1] == 3 or len(each) == 5) for each in completions)
    assert min(map(len, completions)) < 5
    torch.testing.assert_close(rl.logprobs_of(model, rollout), rollout.logprobs)


def test_the_loss_by_hand():
    mask = torch.tensor([[True, True], [True, False]])
    rollout = rl.Rollout([0], torch.zeros(2, 2), mask, torch.zeros(2, 2), 1.0, 0)
    logprobs = torch.tensor([[2.0, 0.5], [2.0, 1e30]]).log().requires_grad_()
    with pytest.raises(ValueError, match="needs 2 rewards, and has none"):
        rl.grpo_loss(logprobs, rollout)
    rollout.rewards = torch.tensor([3.0, 1.0])  # The advantages are 1 and -1.
    loss = rl.grpo_loss(logprobs, rollout)
    assert loss.item() == pytest.approx((-(1.2 + 0.5) / 2 + 2) / 2, abs=1e-3)
    loss.backward()
    assert logprobs.grad.flatten().tolist() == pytest.approx([0, -0.125, 1, 0], abs=1e-3)

    high, low = 0.5 + math.log(2) - 1, 2 - math.log(2) - 1
    held = rl.grpo_loss(logprobs, rollout, reference=torch.zeros(2, 2), beta=1)
    assert (held - loss).item() == pytest.approx(((high + low) / 2 + high) / 2, abs=1e-3)
    assert rl.group_advantages(torch.ones(3)).tolist() == [0, 0, 0]
