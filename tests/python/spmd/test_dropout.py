"""Under `tp`, what a rank alone holds has its own dropout masks, and what all hold has one."""

import functools
import importlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import language_models as models
from split_models import label, own_share, split, whole
from viceroy import spmd

TP = {"tp": 4}
WAYS = {
    "module": nn.Dropout(0.5),
    "in place": lambda x: F.dropout(x.clone(), 0.5, inplace=True),
    "torch.dropout": lambda x: torch.dropout(x, 0.5, True),
    "rand_like": lambda x: x * (torch.rand_like(x) > 0.5),
    "bernoulli_": lambda x: x * x.new_empty(x.shape).bernoulli_(0.5),
}


class Block(nn.Module):
    """It drops out replicated activations between its two layers too."""

    def __init__(self, drop):
        super().__init__()
        self.up, self.down, self.drop, self.masks = nn.Linear(32, 128), nn.Linear(128, 32), drop, []

    def hidden(self, x):
        return self.up(x).sigmoid()

    def dropped(self, x):
        x = self.drop(x) if self.training else x
        self.masks.append(torch.tensor((x == 0).tolist()))
        return x

    def forward(self, x):
        hidden = self.hidden(x)
        beside = self.dropped(x.sigmoid().type_as(hidden))
        return beside + self.down(self.dropped(hidden))


def network(make_block):
    blocks = [make_block(), make_block()]
    return nn.Sequential(nn.Embedding(models.VOCABULARY, 32), *blocks, nn.Linear(32, 23))


def step(mesh, model):
    loss = functools.partial(models.loss_of, model)
    return spmd.forward_backward(model, loss, own_share(mesh, models.batch(0)), microbatches=2)


def masks_of(mesh, drop, reseed=False):
    _, model, _ = split(mesh, lambda: network(lambda: Block(drop)))
    torch.manual_seed(dist.get_rank() if reseed else 0)
    blocks = [each for each in model.modules() if isinstance(each, Block)]
    for block in blocks:
        block.masks.clear()
    step(mesh, model)
    masks = [mask for block in blocks for mask in block.masks]
    place = [mesh.get_local_rank(name) for name in mesh.mesh_dim_names if name != "tp"]
    return place, masks[0::2], masks[1::2]


def assert_independent(masks):
    """Each has 1,024 entries at least, so 0.1 is over six standard deviations."""
    for one, other in itertools.combinations(masks, 2):
        assert (one == other).float().mean() == pytest.approx(0.5, abs=0.1)


def assert_right(ranks):
    assert_independent([mask for _, _, shares in ranks for mask in shares])
    for (place, replicated, _), (other_place, others, _) in itertools.combinations(ranks, 2):
        assert len(replicated) > 1
        assert_independent(replicated)
        if place == other_place:
            assert all(map(torch.equal, replicated, others))


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_dropping_out(run, way):
    assert_right(run(TP, masks_of, WAYS[way]))


@pytest.mark.parametrize("sizes", [{"dp": 2, "tp": 2}, {"pp": 2, "tp": 2}], ids=label)
@pytest.mark.parametrize("reseed", [False, True], ids=["seeded alike", "seeded by rank"])
def test_with_other_dimensions_however_the_ranks_are_seeded(run, sizes, reseed):
    assert_right(run(sizes, masks_of, WAYS["module"], reseed))


def test_a_mask_that_is_made_from_a_shape_is_drawn_for_all_of_the_activations(run):
    ranks = run(TP, masks_of, lambda x: x * (torch.rand(x.shape) > 0.5))
    for _, _, masks in ranks:
        assert_independent(masks[0].chunk(4, -1))
        assert masks[0].shape[-1] == 128 and torch.equal(masks[0], ranks[0][2][0])


def gpt2():
    model = models.transformers_gpt2()
    for block in model.transformer.h:
        block.attn.attn_dropout.p = 0.5
    return model, "transformer.h.0.attn.c_proj"


def llama():
    model = models.transformers_llama()
    for block in model.model.layers:
        block.self_attn.attention_dropout = 0.5
    return model, "model.layers.0.self_attn.o_proj"


def eager_llama():
    model, row = llama()
    model.set_attn_implementation("eager")
    return model, row


def encoder():
    model = models.Encoder()
    for block in model.encoder.layers:
        block.self_attn.dropout = 0.5
    return model, "encoder.layers.0.self_attn.out_proj"


@pytest.mark.parametrize("make", [gpt2, llama, eager_llama, encoder])
def test_the_heads_of_each_rank_have_their_own_masks(run, make):
    def program(mesh):
        """The first token attends to itself alone, so its head gives 0 if that is dropped."""
        _, model, plan = split(mesh, lambda: make()[0])
        assert "every rank computes" not in plan
        seen, row = [], model.get_submodule(make()[1])
        row.register_forward_pre_hook(lambda _, args: seen.append((args[0][:, 0] == 0).tolist()))
        logits = model(models.batch(0, size=512)[:, :2])
        return torch.tensor(seen[0])[:, ::4], getattr(logits, "logits", logits).detach()

    first, second, *_ = run({"dp": 2, "tp": 2}, program)
    assert_independent([first[0], second[0]])
    assert torch.equal(first[1], second[1])


class Checkpointed(Block):
    """Cut anywhere: also between a column and its row."""

    def __init__(self, start, end, reentrant):
        super().__init__(nn.Dropout(0.5))
        self.cut, self.reentrant = slice(start, end), reentrant

    def forward(self, x):
        layers = [self.drop, self.hidden, self.drop, self.drop, self.down, self.drop]

        def through(layers, x):
            return functools.reduce(lambda x, layer: layer(x), layers, x)

        hidden, inner = through(layers[: self.cut.start], x), layers[self.cut]
        if inner and self.training:
            hidden = checkpoint(
                functools.partial(through, inner), hidden, use_reentrant=self.reentrant
            )
        else:
            hidden = through(inner, hidden)
        return x + through(layers[self.cut.stop :], hidden)


def gradients(mesh, make):
    _, model, _ = split(mesh, make)
    torch.manual_seed(0)
    return step(mesh, model), [whole(each.grad) for each in model.parameters()]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_the_masks(run, reentrant):
    def program(mesh):
        expected, *others = (
            gradients(mesh, lambda cut=cut: network(lambda: Checkpointed(*cut, reentrant)))
            for cut in [(0, 0), (0, 6), (0, 3), (2, 4), (3, 6)]
        )
        torch.testing.assert_close(others, [expected] * 4)

    run({"dp": 2, "tp": 2}, program)


def test_tp_splits_the_layers_within_a_reentrant_checkpoint(run):
    class Always(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Block(nn.Identity())

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=True)

    def program(mesh):
        alone, model, plan = split(mesh, lambda: network(Always))
        assert dist.get_rank() or "inner.down by rows" in plan
        for each in (alone, model):
            each(models.batch(0)).square().mean().backward()
        got = [whole(each.grad) for each in model.parameters()]
        torch.testing.assert_close(got, [each.grad for each in alone.parameters()])

    run({"dp": 2, "tp": 2}, program)


def test_transformers_checkpointing_repeats_the_masks_in_a_pipeline(run):
    def checkpointed():
        model, _ = llama()
        model.gradient_checkpointing_enable()
        return model

    def program(mesh):
        expected = gradients(mesh, lambda: llama()[0])
        torch.testing.assert_close(gradients(mesh, checkpointed), expected)

    run({"pp": 2, "tp": 2}, program)


def test_dropout_of_replicated_activations_alone_is_that_of_one_process(run):
    def program(mesh):
        alone, model, _ = split(mesh, lambda: models.GPT(dropout=0.5))
        losses = [
            torch.manual_seed(1) and models.loss_of(m, models.batch(0)) for m in (alone, model)
        ]
        torch.testing.assert_close(*losses)

    run(TP, program)


def test_a_rate_that_is_raised_later(run):
    def program(mesh):
        _, model, _ = split(mesh, lambda: network(lambda: Block(nn.Dropout(0))))
        model[1].drop.p = 0.5
        step(mesh, model)
        return model[1].masks[-1]

    assert_independent(run(TP, program))


def test_a_compiled_model_has_the_same_masks_and_without_dropout_is_one_graph(run):
    def dropping():
        block = models.GPTBlock()
        block.mlp.insert(2, nn.Dropout(0.5))
        return nn.Sequential(nn.Embedding(23, 16), block, nn.Linear(16, 23))

    def program(mesh):
        for make, one_graph in [(dropping, False), (lambda: models.GPT(layers=1), True)]:
            torch.compiler.reset()
            _, model, _ = split(mesh, make)
            both = (model, torch.compile(model, backend="eager", fullgraph=one_graph))
            torch.testing.assert_close(*(torch.manual_seed(1) and step(mesh, m) for m in both))

    run({"tp": 2}, program)


def test_a_compiled_function_may_be_given_a_share(run):
    def program(mesh):
        # As in a proc's second actor, which has settings of its own.
        settings = importlib.import_module("torch._dynamo").__dict__["config"]
        if hasattr(settings, "nontraceable_tensor_subclasses"):
            settings.nontraceable_tensor_subclasses = set()
        drop = torch.compile(lambda x: F.dropout(x[..., : x.shape[-1]], 0.5), backend="eager")
        return masks_of(mesh, drop)

    assert_right(run(TP, program))
