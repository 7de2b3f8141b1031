"""`wrt=` differentiates a part of a model, and no other part moves."""

import copy

import pytest
import torch
from support import assert_matches, batches_of, mlp, per_block, rows, run, state_of
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import ddpfn
from ddpfn.testing import assert_equivalent, simulate

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
DATA = rows(23)


def decaying(params):
    """It would move a parameter whose gradient is zero."""
    return torch.optim.AdamW(params, 0.01, weight_decay=0.5)


def loss(model, batch):
    return F.mse_loss(checkpoint(model, batch[0], use_reentrant=False), batch[1])


def across_rows(model, batch):
    return (model(batch[0]) - batch[1]).square().mean().sqrt()


def in_turn(model, loss, *more):
    def step(state, batch):
        state, _ = ddpfn.train_step(loss, wrt="0")(state, batch)
        return ddpfn.train_step(loss, wrt=["3", "0.bias"], max_grad_norm=0.1)(state, batch)

    start = ddpfn.with_state(state_of(model, decaying))
    return ddpfn.compose(step, start, ddpfn.with_sharded_sampler(DATA, 11), *more)


def plainly(model, loss):
    optimizer = decaying((model := copy.deepcopy(model)).parameters())
    for batch in batches_of(DATA, 11):
        for params, most in (
            ([*model[0].parameters()], 1e9),
            ([*model[3].parameters(), model[0].bias], 0.1),
        ):
            model.zero_grad()
            loss(model, batch).backward(inputs=params)
            nn.utils.clip_grad_norm_(params, most)
            optimizer.step()
    return model


@pytest.mark.parametrize("loss", [loss, across_rows])
@pytest.mark.parametrize(
    ("runner", "more"),
    [
        (simulate, []),
        (simulate, [ddpfn.with_no_sync(2)]),
        (run, []),
        (run, [ddpfn.wrap_with(DDP)]),
        (run, [ddpfn.wrap_with(per_block), ddpfn.with_no_sync(2)]),
    ],
    ids=["simulated", "sliced", "real", "ddp", "fsdp"],
)
def test_two_parts_in_turn(runner, more, loss):
    model = mlp(nn.Linear(6, 6))
    assert_matches(runner(in_turn(model, loss, *more), 3).state, plainly(model, loss))


def test_the_rest_is_not_differentiated_and_the_next_call_has_it_all():
    def checking(model, batch):
        assert not model[0].weight.requires_grad
        return loss(model, batch)

    state = state_of(mlp())
    assert list(ddpfn.grad(checking, wrt="2")(state, DATA[:5])[1]) == ["2.weight", "2.bias"]
    assert len(ddpfn.grad(loss)(state, DATA[:5])[1]) == 4
    assert_equivalent(in_turn(mlp(nn.Linear(6, 6)), loss))


def test_a_tied_weight_goes_by_either_name_and_a_name_is_no_prefix():
    model = nn.ModuleDict({"a": nn.Linear(4, 4), "ab": nn.Linear(4, 4)}).double()
    model.ab.weight = model.a.weight

    def names(wrt):
        return list(
            ddpfn.grad(lambda m, b: m.ab(m.a(b[0])).mean(), wrt=wrt)(state_of(model), DATA[:5])[1]
        )

    assert names("ab") == ["a.weight", "ab.bias"] and names("a") == ["a.weight", "a.bias"]


@pytest.mark.parametrize(
    ("wrt", "message"),
    [
        ("critic", "no parameter 'critic'.* begin with 0, 2, idle"),
        ("0.bias", "all of '0.bias' is frozen"),
        ("idle", "no gradient in what wrt names"),
        ([], "takes names.* got none"),
        (nn.Sequential(nn.Tanh()), "got a Sequential"),
        (nn.Linear(1, 1).parameters(), "got a Parameter"),
    ],
)
def test_what_is_refused(wrt, message):
    model = mlp()
    model[0].bias.requires_grad_(False)
    model.add_module("idle", nn.Identity())
    model.idle.spare = nn.Parameter(torch.ones(1))
    with pytest.raises((TypeError, ValueError), match=message):
        ddpfn.grad(lambda m, b: m(b[0]).mean(), wrt=wrt)(state_of(model), DATA[:5])
