"""What a step's checkpoint remembers from the step before never hides a change."""

import weakref

import pytest
import torch
from torch import nn

from viceroy._replay.format import attachments, wanted
from viceroy._replay.record.deferred import Deferred
from viceroy._replay.state import anchors, checkpoint, step_checkpoint


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(32, 32), nn.Softmax(-1), nn.BatchNorm1d(32), nn.Linear(32, 32))
    model[3].weight = model[0].weight
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}


class Recording:
    def __init__(self):
        self.roots = build(0)
        self.anchors, self.deferred = anchors.Anchors(self.roots), Deferred(1 << 20, None)
        self.writer = step_checkpoint.Writer(self.anchors)
        self.write()

    def write(self):
        self.deferred.begin_step()
        written = self.writer.write([], self.deferred, 1 << 20)
        listed = wanted.read([bytes(each) for each in self.deferred.take_wanted(0)])
        return [written.data, *map(bytes, written.buffers)], list(listed)


def replace_data(parameter):
    parameter.data = torch.randn_like(parameter)


CHANGES = {
    "nothing": lambda model: None,
    "a large weight in place": lambda model: model[0].weight.data.mul_(2),
    "a small weight in place": lambda model: model[0].bias.data.clamp_(min=0),
    "a large weight's memory": lambda model: replace_data(model[0].weight),
    "a small weight's memory": lambda model: replace_data(model[3].bias),
    "a frozen weight": lambda model: model[0].weight.requires_grad_(False),
    "a new weight": lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(32))),
    "a number with the same hash": lambda model: setattr(model[1], "dim", -2),
    "the mode": lambda model: model.eval(),
    "a buffer": lambda model: model(torch.randn(4, 32)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_has_what_changed_since_the_one_before(change, tmp_path, monkeypatch):
    recording = Recording()
    model = recording.roots["model"]
    CHANGES[change](model)
    fields, listed = recording.write()

    monkeypatch.setattr(attachments, "_paths", {})
    for each in listed:
        data, sample = recording.deferred.values[each.key].read()
        assert (each.size, each.stamp) == (len(data), wanted.stamp(0, sample))
    pieces = {each.key: recording.deferred.values[each.key].read()[0] for each in listed}
    attachments.unpack(pieces.items(), tmp_path)
    roots = build(1)
    checkpoint.load(fields, anchors.follow(recording.anchors.paths, roots), [], ())

    def state(model):
        settings = [(each.training, getattr(each, "dim", 0)) for each in model]
        return model.state_dict(), [each.requires_grad for each in model.parameters()], settings

    torch.testing.assert_close(state(roots["model"]), state(model), rtol=0, atol=0)
    assert roots["optimizer"].param_groups[0]["params"][0] is roots["model"][3].weight


def test_it_keeps_no_weight_alive_even_after_a_failure_has_pinned_them():
    recording = Recording()
    storage = weakref.ref(recording.roots["model"][0].weight.untyped_storage())
    pinned = [each.pinned() for each in recording.deferred.values.values()]
    recording.roots["model"][0].weight.data = torch.empty(0)
    assert storage() is not None
    del pinned
    assert storage() is None
