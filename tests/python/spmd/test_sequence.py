"""Under `tp` a rank stores only its own tokens, and the results are those of one process."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import language_models as models
from split_models import label, own_share, split, whole
from viceroy import spmd
from viceroy.spmd import _sequence

exhaustive = pytest.mark.exhaustive
WIDTH = models.WIDTH


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.gate, self.function = nn.Parameter(torch.zeros(WIDTH)), function

    def forward(self, x):
        return x + self.gate * self.function(self, x)


def remember(module, x):
    module.last = x.mean()
    return x


class MixesItsGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / gradient.norm())


@pytest.mark.parametrize(
    ("module", "alone"),
    [
        (nn.LayerNorm(WIDTH), True),
        (nn.RMSNorm(WIDTH, elementwise_affine=False), True),
        (Custom(lambda _, x: x.softmax(-1)), True),
        (Custom(lambda _, x: x.roll(1, 1)), False),
        (Custom(lambda _, x: x.mean(0)), False),
        (Custom(lambda _, x: x * torch.arange(x.shape[1])[:, None]), False),
        (Custom(lambda _, x: x / x.shape[1]), False),
        (Custom(lambda self, x: x.cumsum(1) if self.training else x), False),
        (Custom(lambda self, x: F.dropout(x, 0.1, self.training)), False),
        (Custom(lambda _, x: MixesItsGradient.apply(x)), False),
        (Custom(lambda _, x: x.mul_(2).clone()), False),
        (Custom(remember), False),
        (nn.LayerNorm((5, WIDTH), elementwise_affine=False), False),
        (nn.BatchNorm1d(5), False),
    ],
)
def test_only_a_module_that_treats_each_token_alone_gets_some_of_them(module, alone):
    assert _sequence.treats_tokens_alone(module, torch.ones(2, 5, WIDTH)) == alone


class Mixing(models.GPTBlock):
    """It mixes positions in a norm, and in its own code for lengths that no trial has."""

    def __init__(self):
        super().__init__(dropout=0.3)
        self.ln_2 = Custom(lambda _, x: x.cumsum(1))
        nn.init.ones_(self.ln_2.gate)

    def forward(self, x):
        if x.shape[1] > 5:
            x = x + self.ln_1(x).roll(1, 1).mean(0)
        return super().forward(x)


def mixing():
    model = models.GPT(layers=2)
    model.h = nn.ModuleList([Mixing(), Mixing()])
    return model


def compare(mesh, make, shapes):
    alone, model, plan = split(mesh, make)
    copies = mesh["dp"].size() if "dp" in mesh.mesh_dim_names else 1
    for samples, length in shapes:
        tokens = models.batch(0, samples * copies)[:, : length + 1]
        torch.manual_seed(0)
        (expected := models.loss_of(alone, tokens)).backward()
        torch.manual_seed(0)
        loss_of = functools.partial(models.loss_of, model)
        loss = spmd.forward_backward(model, loss_of, own_share(mesh, tokens))
        torch.testing.assert_close(loss, expected)
        for name, each in model.named_parameters():
            gradient = alone.get_parameter(name).grad
            torch.testing.assert_close(whole(each.grad), gradient, atol=3e-5, rtol=1e-4, msg=name)
        alone.zero_grad(), model.zero_grad()
    return plan


def test_a_model_may_mix_positions_anywhere_and_have_any_length(run):
    plan = run({"tp": 4}, compare, mixing, [(3, 7), (1, 5), (1, 1)])[0]
    assert "h.0.ln_2, h.1.ln_2: on the whole sequence" in plan


@exhaustive
@pytest.mark.parametrize(
    "make",
    [
        *(models.transformers_llama, models.transformers_gpt2),
        *(models.Llama, models.Encoder, models.Translator, models.CheckpointedGPT),
    ],
)
@pytest.mark.parametrize("sizes", [{"tp": 4}, {"dp": 2, "tp": 2}, {"pp": 2, "tp": 2}], ids=label)
def test_lengths_that_tp_does_not_divide(run, sizes, make):
    plan = run(sizes, compare, make, [(3, 7), (1, 5), (1, 1)])[0]
    assert "the sequence by tokens" in plan and "whole sequence" not in plan


def stored_by_blocks(model):
    """Bytes that the backward pass needs, for 64 more samples."""

    def stored(samples):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
            model.through_blocks(torch.randn(samples, 8, WIDTH, requires_grad=True))
        return sum(each.nbytes() for each in storages.values())

    return stored(128) - stored(64)


def test_a_rank_stores_its_share_of_the_activations(run):
    def program(mesh):
        make = functools.partial(models.GPT, layers=1, dropout=0.1)
        alone, model, _ = split(mesh, make)
        _, unsplit, _ = split(mesh, make, split_sequence=False)
        return [stored_by_blocks(each) / stored_by_blocks(alone) for each in (model, unsplit)]

    for share, without in run({"tp": 4}, program):
        assert share <= 0.25 and without > 0.4


def test_hooks_on_one_rank_see_whole_tensors_and_autocast_works(run):
    def program(mesh):
        alone, model, _ = split(mesh, lambda: models.GPT(layers=1))
        seen = {alone: [], model: []}

        def hook(log, module, args, result):
            log.append(result.detach().square().sum((0, 2)))
            result.register_hook(lambda gradient: log.append(gradient.square().sum((0, 2))))

        for each, log in seen.items():
            if mesh.get_rank() == 0:
                each.h[0].ln_2.register_forward_hook(functools.partial(hook, log))
            with torch.autocast("cpu"):
                loss = models.loss_of(each, models.batch(0))
            loss.backward()
            log += [whole(weight.grad) for weight in each.parameters()]
        for got, expected in zip(seen[model], seen[alone], strict=True):
            assert (got - expected).norm() < 0.1 * expected.norm()

    run({"tp": 4}, program)


def assert_same_gradients(model, alone, called):
    tokens = models.batch(0)
    for each in (alone, called):
        models.loss_of(each, tokens).backward()
    for name, each in model.named_parameters():
        torch.testing.assert_close(whole(each.grad), alone.get_parameter(name).grad, msg=name)


def test_one_rank_alone_may_call_a_norm_or_a_column_in_the_middle_of_a_pass(run):
    def program(mesh):
        alone, model, _ = split(mesh, models.Llama)
        block = model.layers["0"]

        def look(module, args):
            block.attention.wv(model.norm(args[0]))
            with torch.no_grad():
                model.norm(args[0])

        if mesh.get_rank() == 0:
            block.attention.wk.register_forward_pre_hook(look)
        assert_same_gradients(model, alone, model)

    run({"tp": 2}, program)


def one_block():
    model = models.Llama()
    model.layers = nn.ModuleDict({"0": model.layers["0"]})
    return model


@pytest.mark.parametrize(
    ("make", "backend", "blocks"),
    [
        (one_block, "eager", False),
        pytest.param(one_block, "aot_eager", False, marks=exhaustive),
        pytest.param(one_block, "aot_eager", True, marks=exhaustive),
        pytest.param(lambda: models.CheckpointedGPT(1), "aot_eager", False, marks=exhaustive),
    ],
)
def test_one_rank_may_run_uncompiled_as_it_does_with_a_breakpoint(run, make, backend, blocks):
    def program(mesh):
        torch.compiler.reset()
        alone, model, _ = split(mesh, make)
        if blocks:
            model.layers["0"].compile(backend=backend)
        called = model if blocks else torch.compile(model, backend=backend)
        with torch.compiler.set_stance("force_eager" if mesh.get_rank() else "default"):
            assert_same_gradients(model, alone, called)

    run({"tp": 2}, program)
