"""A split model computes what the whole one does: losses, gradients and weights."""

import contextlib
import functools
import math

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint

import language_models as models
from split_models import label, own_share, split, whole
from viceroy import spmd
from viceroy.actor import ActorError, current_rank

STEPS = 2
GATHERED = "every rank computes all that lies between"


def compare(mesh, make):
    alone, model, plan = split(mesh, make)
    optimizers = [torch.optim.SGD(m.parameters(), 0.5, 0.9, foreach=True) for m in (alone, model)]
    loss_of = functools.partial(models.loss_of, model)
    for step in range(STEPS):
        tokens = models.batch(step)
        expected = models.loss_of(alone, tokens)
        expected.backward()
        torch.testing.assert_close(
            spmd.forward_backward(model, loss_of, own_share(mesh, tokens), microbatches=2), expected
        )
        torch.testing.assert_close(
            spmd.clip_grad_norm_(torch.compile(model, backend="eager"), 0.3),
            nn.utils.clip_grad_norm_(alone.parameters(), 0.3),
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    state, expected = model.state_dict(), alone.state_dict()
    for name, tensor in state.items():
        torch.testing.assert_close(whole(tensor), expected[name], msg=name)
    with torch.no_grad():
        alone.eval(), model.eval()
        evaluated = spmd.forward_backward(model, loss_of, own_share(mesh, tokens))
        torch.testing.assert_close(evaluated, models.loss_of(alone, tokens))
    held = sum(getattr(each, "_local_tensor", each).numel() for each in model.parameters())
    share = held / sum(each.numel() for each in alone.parameters())
    return {"plan": plan, "names": set(state), "missing": set(expected), "share": share}


def check(run, sizes, make):
    ranks = run(sizes, compare, make)
    assert set.union(*(rank["names"] for rank in ranks)) == ranks[0]["missing"]
    assert [bool(rank["plan"]) for rank in ranks] == [True] + [False] * (len(ranks) - 1)
    return ranks[0]["plan"], max(rank["share"] for rank in ranks)


@pytest.mark.parametrize(
    "sizes",
    [
        *({name: 4} for name in ("tp", "pp")),
        pytest.param({"dp": 4}, marks=pytest.mark.exhaustive),
        pytest.param({"dp": 2, "tp": 2}, marks=pytest.mark.exhaustive),
        pytest.param({"pp": 2, "dp": 2}, marks=pytest.mark.exhaustive),
        {"tp": 2, "dp": 1, "pp": 2},
        {"tp": 2, "pp": 2, "dp": 2},
    ],
    ids=label,
)
def test_each_mesh_trains_a_gpt_as_one_process_does(run, sizes):
    plan, share = check(run, sizes, models.GPT)
    assert GATHERED not in plan
    assert share < 1.5 / math.prod(sizes.values())


KINDS = [
    *(models.Llama, models.Encoder, models.Translator, models.CheckpointedGPT),
    *(models.sequential, models.transformers_gpt2, models.transformers_llama),
]


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        pytest.param(make, sizes, marks=[pytest.mark.exhaustive] * ((row + column) % 2))
        for row, make in enumerate(KINDS)
        for column, sizes in enumerate([{"tp": 2, "dp": 1, "pp": 2}, {"dp": 2, "tp": 2}])
    ],
    ids=lambda value: label(value) if isinstance(value, dict) else None,
)
def test_each_kind_of_transformer_trains_as_in_one_process(run, sizes, make):
    plan, share = check(run, sizes, make)
    assert GATHERED not in plan
    assert share < 0.5


def test_the_plan_says_what_goes_where(run):
    plan = run({"tp": 2, "pp": 2, "dp": 2}, lambda mesh: split(mesh, models.GPT)[2])[0]
    assert plan.splitlines() == [
        "GPT, 13,648 parameters, on tp=2, pp=2, dp=2 (cpu)",
        "  pp  stage 0: h.0-1, wte, wpe, lm_head",
        "  pp  stage 1: h.2-3, wte, ln_f, lm_head",
        "  tp  h.0-3: attn.c_attn by columns, attn.c_proj by rows",
        "  tp  h.0-3: mlp.0 by columns, mlp.2 by rows",
        "  tp  wte by width",
        "  tp  lm_head by width",
        "  tp  the sequence by tokens, in norms and in what the backward pass needs",
        "  tp  the rest is whole on every rank",
        "  dp  FSDP shards each of h.0-3, and the rest",
    ]


@pytest.mark.parametrize(
    "make",
    [lambda: models.GPT(heads=2), models.Llama, lambda: models.Llama(normed=True)],
    ids=["two heads", "two heads of keys", "a norm between"],
)
def test_attention_that_cannot_run_on_a_share_is_gathered(run, make):
    plan, share = check(run, {"tp": 4}, make)
    assert [GATHERED in line for line in plan.splitlines()[1:3]] == [True, False]
    assert share < 0.4


def test_without_pp_the_usual_loop_and_torchs_clipping_work(run):
    def program(mesh):
        alone, model, _ = split(mesh, models.GPT)
        tokens = models.batch(0)
        models.loss_of(alone, tokens).backward()
        models.loss_of(model, own_share(mesh, tokens)).backward()
        return [whole(nn.utils.clip_grad_norm_(m.parameters(), 1)).item() for m in (alone, model)]

    for expected, got in run({"dp": 2, "tp": 2}, program):
        assert got == pytest.approx(expected, rel=1e-5)


def test_gradients_accumulate_over_batches_of_any_shape_with_frozen_stages(run):
    def make():
        model = models.GPT()
        model.h[:3].requires_grad_(False)
        return model

    def program(mesh):
        alone, model, _ = split(mesh, make)
        for tokens in (models.batch(0), models.batch(1, size=6)[:, :5], models.batch(2, size=2)):
            models.loss_of(alone, tokens).backward()
            spmd.forward_backward(
                model,
                lambda b: models.loss_of(model, b["tokens"]),
                {"tokens": own_share(mesh, tokens)},
            )
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(whole(parameter.grad), alone.get_parameter(name).grad)

    run({"pp": 2, "dp": 2}, program)
    run({"pp": 4}, program)


def test_a_checkpoint_from_one_mesh_loads_on_another(run, tmp_path):
    def save(mesh):
        checkpoint.save(split(mesh, models.GPT)[1].state_dict(), checkpoint_id=tmp_path)

    def load(mesh):
        alone, model, _ = split(mesh, models.GPT)
        for tensor in (state := model.state_dict()).values():
            tensor.zero_()
        checkpoint.load(state, checkpoint_id=tmp_path)
        torch.testing.assert_close({name: whole(state[name]) for name in state}, alone.state_dict())

    run({"tp": 2, "dp": 1, "pp": 2}, save)
    run({"dp": 2, "tp": 2}, load)


def test_a_model_may_compute_its_own_loss_and_checkpoint_its_activations(run):
    def make():
        model = models.transformers_llama()
        model.gradient_checkpointing_enable()
        return model

    def program(mesh):
        alone, model, _ = split(mesh, make)
        tokens = models.batch(0)
        inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": tokens < 21}
        (expected := alone(**inputs).loss).backward()
        loss = spmd.forward_backward(model, lambda inputs: model(**inputs).loss, inputs)
        torch.testing.assert_close(loss, expected)
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(whole(parameter.grad), alone.get_parameter(name).grad)

    run({"tp": 2, "dp": 1, "pp": 2}, program)


def test_torchs_attention_gives_the_same_for_every_way_of_calling_it(run):
    class Attender(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 4)

        def forward(self, x, **options):
            return self.attention(x, x[:4], x[:4], **options)

    def program(mesh):
        alone, model, _ = split(mesh, Attender, example=torch.ones(5, 8))
        x, mask = torch.randn(5, 2, 8), torch.randn(8, 5, 4)
        for given, options in [
            (x, {"attn_mask": mask}),
            (x, {"average_attn_weights": False, "key_padding_mask": torch.eye(2, 4).bool()}),
            (x[:, 0], {"attn_mask": mask[:4], "need_weights": False}),
            (x[:, 0], {}),
        ]:
            torch.testing.assert_close(model(given, **options), alone(given, **options))

    run({"tp": 4}, program)


class Skipping(models.GPT):
    def through_blocks(self, x):
        first = x = self.h[0](x)
        for block in self.h[1:]:
            x = block(x)
        return x + first


class Adding(models.GPT):
    def through_blocks(self, x):
        for block in self.h:
            x = x + block(x)
        return x


class Looping(models.GPT):
    def through_blocks(self, x):
        return super().through_blocks(super().through_blocks(x))


class Particular(models.GPT):
    def forward(self, *, words):
        return super().forward(words)


def refusal(run, sizes, program):
    with pytest.raises(ActorError) as caught:
        run(sizes, program)
    return caught.value


@pytest.mark.parametrize(
    ("sizes", "make", "advice"),
    [
        ({"dp": 2, "gpus": 2}, models.GPT, 'procs.rename(gpus="tp")'),
        ({"tp": 4}, lambda: nn.Linear(8, 8), "choose a tp that divides its widths, or use dp"),
        ({"pp": 4}, lambda: nn.Linear(8, 8), "keep those in an nn.ModuleList"),
        ({"pp": 4}, lambda: models.GPT(layers=3), "make pp at most 3"),
        ({"pp": 4}, Skipping, "also depends on h.0."),
        ({"pp": 4}, Adding, "move what happens between them into the block"),
        ({"pp": 4}, Looping, "called once in a pass, and h.0 is not"),
        ({"tp": 4}, Particular, "example="),
        ({"dp": 4}, lambda: nn.LazyLinear(8), "run it once first"),
    ],
    ids=label,
)
def test_what_cannot_be_split_is_refused_at_the_users_line(run, sizes, make, advice):
    error = refusal(run, sizes, lambda mesh: spmd.parallelize(make(), mesh))
    assert isinstance(error.exception, ValueError) and advice in str(error.exception)
    assert "lambda mesh: spmd.parallelize(make(), mesh)" in str(error)


def test_a_refused_model_is_left_whole_and_an_example_lets_one_be_split(run):
    def program(mesh):
        model = Skipping()
        with contextlib.suppress(ValueError):
            spmd.parallelize(model, mesh)
        assert models.loss_of(model, models.batch(0)).isfinite() and model.training
        return split(mesh, Particular, example={"words": models.batch(0)[:, :3]})[2]

    assert "stage 1: h.2-3" in run({"tp": 2, "dp": 1, "pp": 2}, program)[0]


@pytest.mark.parametrize("name", ["tp", "pp"])
@pytest.mark.parametrize("alike", [0, 3])
def test_ranks_that_share_a_model_must_share_every_batch(run, name, alike):
    def program(mesh):
        _, model, _ = split(mesh, models.GPT)
        for tokens in map(models.batch, [*range(alike), current_rank().rank]):
            spmd.forward_backward(model, functools.partial(models.loss_of, model), tokens)

    assert f"the ranks along {name} hold parts" in str(refusal(run, {name: 4}, program))


@pytest.mark.parametrize(
    ("use", "kind", "advice"),
    [
        (lambda model, tokens: model(tokens), RuntimeError, "spmd.forward_backward(model"),
        (
            lambda model, tokens: spmd.forward_backward(model, model, tokens, microbatches=3),
            *(ValueError, "a divisor of the 8 samples"),
        ),
        (
            lambda model, tokens: spmd.forward_backward(model, model, tokens, tokens[:3]),
            *(ValueError, "whose lengths are [3, 8]"),
        ),
        (
            lambda model, tokens: spmd.forward_backward(model, lambda _: 1 / 0, tokens),
            *(ZeroDivisionError, "division by zero"),
        ),
    ],
)
def test_a_pipeline_that_is_misused_says_how_to_use_it(run, use, kind, advice):
    error = refusal(run, {"pp": 4}, lambda mesh: use(split(mesh, models.GPT)[1], models.batch(0)))
    assert isinstance(error.exception, kind) and advice in str(error.exception)
