"""A split model's rank replays, also from a trace of before its masks and weights were mended."""

import pytest
import torch
from torch import nn

from viceroy import replay, spmd
from viceroy.actor import Actor, ActorError, endpoint, this_host
from viceroy.spmd import _parallelize


class Trainer(Actor):
    def __init__(self, depth):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        model = nn.Sequential(
            nn.Embedding(9, 8), nn.TransformerEncoder(layer, depth), nn.Linear(8, 9)
        )
        self.model = spmd.parallelize(model, spmd.device_mesh(device_type="cpu"))

    def loss(self, tokens):
        return nn.functional.cross_entropy(self.model(tokens).mT, tokens, ignore_index=0)

    @endpoint
    def step(self):
        tokens = torch.tensor([[1, 2, 3], [4, 0, 0]])
        loss = spmd.forward_backward(self.model, self.loss, tokens, microbatches=2)
        raise ValueError(loss.item(), spmd.clip_grad_norm_(self.model, 1).item())


def as_released():
    _parallelize.revised = lambda name: False


@pytest.mark.parametrize(
    ("name", "depth", "bootstrap"),
    [
        ("tp", 1, None),
        ("tp", 1, as_released),
        pytest.param("pp", 3, None, marks=pytest.mark.exhaustive),
    ],
)
def test_a_step_with_dropout_and_ignored_targets_replays(name, depth, bootstrap):
    procs = this_host().spawn_procs({name: 2}, bootstrap=bootstrap)
    with pytest.raises(ActorError, match="ValueError") as raised:
        procs.spawn("trainers", Trainer, depth).step.call().get(240)
    assert replay.run(raised.value.trace).outcome == "reproduced"
    procs.stop(timeout=0.3).get(60)
