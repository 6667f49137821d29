import pytest
import torch

from viceroy.actor import Actor, ActorError, endpoint


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 3))

    def forward(self, batch):
        return self.layers(batch)


class Trainer(Actor):
    @endpoint
    def step(self):
        try:
            Model()(torch.ones(2, 4))
        except RuntimeError as error:
            raise ValueError("a bad batch") from error


def test_torchs_frames_are_folded_but_for_the_one_that_raised(spawn_procs):
    with pytest.raises(ActorError) as caught:
        spawn_procs(1).spawn("trainers", Trainer).step.call_one().get(120)
    text = str(caught.value)
    assert "_call_impl" not in text and text.count(" frames in torch]\n") == 2
    for line in ("Model()(torch", "return self.layers(batch)", "F.linear(", "cannot be multiplied"):
        assert line in text
    assert text.endswith("ValueError: a bad batch")
    assert "_call_impl" in caught.value.failures[0].full_traceback
