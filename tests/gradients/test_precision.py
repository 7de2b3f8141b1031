"""Half precision and very large values."""

import pytest
import torch
from support import (
    mlp,
    mse,
    rows,
    run,
    state_of,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn.testing import simulate


@pytest.mark.parametrize(
    ("micro", "world", "wrapper"),
    [(256, 1, None), (1024, 1, None), (1, 64, None), (256, 2, DDP), (256, 2, fully_shard)],
)
def test_many_bfloat16_terms_are_summed_in_float32(micro, world, wrapper):
    def step(state, batch):
        state, grads, values = ddpfn.grad(lambda model, x: model(x).mean())(state, batch)
        return state.replace(extras=grads), values

    x = (torch.rand(1024, 4) + 1).bfloat16()
    parts = [ddpfn.with_state(state_of(nn.Linear(4, 1).bfloat16())), ddpfn.with_no_sync(micro)]
    parts += [ddpfn.with_sharded_sampler(x, 1024), *([ddpfn.wrap_with(wrapper)] if wrapper else [])]
    grads = (run if wrapper else simulate)(ddpfn.compose(step, *parts), world).state.extras
    assert grads["weight"].dtype == torch.bfloat16
    torch.testing.assert_close(grads["weight"][0].double(), x.double().mean(0), rtol=0.01, atol=0)


def test_large_finite_gradients_are_not_skipped():
    model = nn.Linear(4, 1, bias=False)
    state = ddpfn.TrainState.create(model, torch.optim.SGD(model.parameters(), lr=1e-20))
    step = ddpfn.with_skip_nonfinite()(ddpfn.train_step(lambda model, x: model(x).mean()))
    new, values = step(state, torch.full((3, 4), 1e20))
    assert values["skipped"].compute() == 0
    torch.testing.assert_close(new.params["weight"], model.weight.detach() - 1)


def test_a_million_micro_batches_cost_no_more_than_the_rows(monkeypatch):
    rounds = []
    monkeypatch.setattr(
        "ddpfn.gradients.engine.Engine.slice",
        lambda _, last: rounds.append(last) or torch.enable_grad(),
    )
    ddpfn.compose(ddpfn.train_step(mse), ddpfn.with_no_sync(10**6), ddpfn.with_audit(False))(
        state_of(mlp()), rows(4)[:]
    )
    assert len(rounds) == 4
