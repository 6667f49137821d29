"""Models on `meta`, checkpoints, balanced stages, and the choice of sizes."""

import contextlib
import functools
import io
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_model
from torch import nn
from torch.distributed import checkpoint

import language_models as models
from split_models import label, own_share, split, whole
from viceroy import spmd
from viceroy.actor import ActorError
from viceroy.spmd import _balance, _timing

exhaustive = pytest.mark.exhaustive


def set_mask(module):
    if isinstance(module, models.FusedAttention):
        module.future.copy_(torch.ones_like(module.future).triu(1))


def from_meta(mesh, make, **options):
    with torch.device("meta"):
        model = make()
    with contextlib.redirect_stdout(io.StringIO()) as plan:
        return spmd.parallelize(model, mesh, **options), plan.getvalue()


def assert_trains_alike(mesh, model, alone):
    tokens = models.batch(0)
    (expected := models.loss_of(alone, tokens)).backward()
    loss_of = functools.partial(models.loss_of, model)
    torch.testing.assert_close(
        spmd.forward_backward(model, loss_of, own_share(mesh, tokens)), expected
    )
    for name, each in model.named_parameters():
        torch.testing.assert_close(whole(each.grad), alone.get_parameter(name).grad, msg=name)


@pytest.mark.parametrize(
    ("sizes", "make", "kind"),
    [
        ({"dp": 2, "tp": 2}, models.transformers_llama, "safetensors"),
        ({"tp": 2, "pp": 2}, models.GPT, "distributed"),
        pytest.param({"tp": 2, "pp": 2}, models.transformers_gpt2, "safetensors", marks=exhaustive),
        pytest.param({"pp": 2, "dp": 2}, models.GPT, "safetensors", marks=exhaustive),
        pytest.param({"dp": 4}, models.transformers_llama, "distributed", marks=exhaustive),
    ],
    ids=label,
)
def test_a_model_on_meta_loads_its_shards(run, tmp_path, sizes, make, kind):
    def program(mesh):
        torch.manual_seed(0)
        alone, path = make(), tmp_path / f"{mesh.get_rank()}.{kind}"
        if kind == "safetensors":
            save_model(alone, path)
        else:
            checkpoint.save({"model": alone.state_dict()}, checkpoint_id=path, no_dist=True)
        torch.manual_seed(1)
        model, plan = from_meta(mesh, make, weights=path)
        assert_trains_alike(mesh, model, alone)
        return plan

    plan = run(sizes, program)[0]
    assert "every rank computes" not in plan and "not loaded" not in plan


def test_a_model_on_meta_gets_the_same_weights_on_any_mesh(run):
    def program(mesh):
        torch.manual_seed(mesh.get_rank())
        model, _ = from_meta(mesh, models.GPT, init=set_mask)
        return {name: whole(each) for name, each in model.state_dict().items()}

    states = [
        {name: each for rank in run(sizes, program) for name, each in rank.items()}
        for sizes in ({"dp": 2, "tp": 2}, {"tp": 2, "pp": 2})
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    state, built = states[0], models.GPT().state_dict()
    assert state.keys() == built.keys() and state["wte.weight"].equal(state["lm_head.weight"])
    assert not state["h.0.mlp.0.weight"].equal(state["h.1.mlp.0.weight"])
    for name in ("h.3.attn.future", "ln_f.weight"):
        assert state[name].equal(built[name])
    assert state["h.2.mlp.2.weight"].std() == pytest.approx(built["h.2.mlp.2.weight"].std(), 0.2)


def test_what_has_no_value_or_the_wrong_one_is_named(run, tmp_path):
    def refusal(make, **options):
        with pytest.raises(ActorError) as raised:
            run({"dp": 2, "tp": 2}, lambda mesh: from_meta(mesh, make, **options)[1])
        return str(raised.value.exception)

    other = models.GPT(layers=3)
    other.ln_f = nn.LayerNorm(5)
    save_model(other, path := tmp_path / "other.safetensors")
    told = refusal(models.GPT, weights=tmp_path)
    assert "lacks h.3.ln_1.weight" in told and "ln_f.weight as [5], not [16]" in told
    assert "is no .safetensors file" in refusal(models.GPT, weights=path.with_name("none"))
    deeper = tmp_path / "deeper.safetensors"
    save_model(models.GPT(layers=5), deeper)
    plans = run({"dp": 2, "tp": 2}, lambda mesh: from_meta(mesh, models.GPT, weights=deeper)[1])
    assert "not loaded: h.4." in plans[0]
    deeper.write_bytes(deeper.read_bytes()[:-9])
    assert f"{deeper} cannot be read" in refusal(models.GPT, weights=tmp_path)
    assert "nothing gives a value to h.0.attn.future" in refusal(models.GPT)


def test_embeddings_and_the_output_layer_are_split_unless_their_weight_is_read(run):
    def program(mesh):
        _, model, _ = split(mesh, models.GPT)
        layers = (model.wte, model.wpe, model.lm_head)
        return [each.weight.placements[-1].is_shard() for each in layers]

    assert run({"dp": 2, "tp": 2}, program)[0] == [True, False, True]


def test_the_stage_with_a_large_output_layer_gets_fewer_blocks(run):
    def make():
        blocks = [models.GPTBlock() for _ in range(6)]
        return nn.Sequential(nn.Embedding(23, 16), *blocks, nn.Linear(16, 8000))

    plan = run({"tp": 2, "pp": 2}, lambda mesh: from_meta(mesh, make, init=set_mask)[1])[0]
    assert "stage 0: 1-5, 0" in plan and "stage 1: 6, 7" in plan and "7 by columns" in plan


class Slow(models.GPTBlock):
    """Its extra work is of a kind that torch does not count."""

    def __init__(self, rounds):
        super().__init__()
        self.rounds = rounds

    def forward(self, x):
        for _ in range(self.rounds):
            x = x.tanh()
        return super().forward(x)


def test_slow_blocks_get_a_shorter_stage_on_every_rank(run):
    def make():
        blocks = [Slow(1500 if at < 2 else 0) for at in range(6)]
        return nn.Sequential(nn.Embedding(23, 16), *blocks, nn.Linear(16, 23))

    def program(mesh):
        model, _ = from_meta(mesh, make, init=set_mask)
        return sum(isinstance(each, Slow) for each in model)

    assert run({"tp": 2, "pp": 2}, program) == [1, 5, 1, 5]


def test_noise_moves_no_cut():
    times = [1.0, 1.4, 1.1, 1.3, 5.0, 1.2]
    assert _timing.without_noise(times, [*"aaaaab"]) == [1.0, 1.0, 1.0, 1.0, 5.0, 1.2]
    assert _balance.improved([0, 2, 3], [[1.04, 1, 1]]) == [0, 2, 3]
    assert _balance.improved([0, 2, 3], [[1.5, 1, 1]]) == [0, 1, 3]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(1, 50)] * 2), min_size=3, max_size=8), st.integers(1, 3))
def test_no_other_cuts_have_a_lighter_heaviest_stage(blocks, stages):
    costs = list(zip(*blocks, strict=True))

    def heaviest(cuts):
        return max(sum(x[a:b]) / sum(x) for x in costs for a, b in itertools.pairwise(cuts))

    others = itertools.combinations(range(1, len(blocks)), stages - 1)
    best = min(heaviest([0, *inner, len(blocks)]) for inner in others)
    assert heaviest(_balance.cuts(costs, stages)) == pytest.approx(best)


def transformer(width, depth, heads):
    with torch.device("meta"):
        layers = [nn.TransformerEncoderLayer(width, heads, 4 * width) for _ in range(depth)]
        return nn.Sequential(
            nn.Embedding(32000, width), *layers, nn.Linear(width, 32000)
        ).bfloat16()


def test_a_plan_follows_the_memory_and_the_links():
    small, large = transformer(1024, 12, 16), transformer(8192, 80, 64)
    assert spmd.plan(small, 8, batch=64) == {"pp": 1, "dp": 8, "tp": 1}
    chosen = spmd.plan(large, 64, "80GiB")
    assert chosen["pp"] * chosen["dp"] * chosen["tp"] == 64 and chosen["dp"] < 64
    assert chosen["tp"] <= 8 and "chosen" in str(chosen)
    fast, slow = (spmd.plan(large, 64, "1TiB", links=(300e9, each)) for each in (300e9, 1e9))
    assert slow["pp"] > fast["pp"]
    assert spmd.plan(transformer(96, 2, 3), 3, batch=1) == {"pp": 1, "dp": 1, "tp": 3}


def test_a_model_that_fits_no_plan_is_told_what_it_needs():
    with pytest.raises(ValueError, match=r"fits no plan: it needs \d+ GiB on each rank.* 80.0 GiB"):
        spmd.plan(transformer(8192, 80, 64), 4)
    with pytest.raises(ValueError, match="ranks is a positive integer"):
        spmd.plan(nn.Linear(2, 2), 0)
